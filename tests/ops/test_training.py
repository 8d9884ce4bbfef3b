"""What a training loop asks for: neighbours with gradients, padding rows, and whole models."""

import os
import threading
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, normalize

import skdist
import skdist.torch
from gradient_cases import SMOOTH_PLAIN_CASES, interior
from helpers import assert_same_bits, rejected, run_python
from registry import for_each
from samples import Case, normal
from skdist._core.validation import make_problem
from skdist._ops import operation
from skdist._ops.pytorch import threads as torch_threads
from skdist._utils import threads
from skdist_kernels.cpu.gradients import backward_loop
from torch_cases import (
    assert_agree,
    leaves,
    leaves_for,
    penalty_gradients,
    plain_kneighbors,
    value_and_gradients,
)


@pytest.mark.parametrize(
    "shapes",
    [((7, 3), (9, 3)), ((4, 7, 3), (4, 9, 3)), ((2, 1, 7, 20), (3, 9, 20)), ((7, 3), (2, 9, 3))],
)
@pytest.mark.parametrize("k", [1, 4])
def test_neighbours_agree_with_pytorch(shapes, k):
    a, b = leaves(*shapes)
    torch.testing.assert_close(skdist.torch.kneighbors(a, b, k), plain_kneighbors(a, b, k))
    assert_agree(
        lambda a, b: skdist.torch.kneighbors(a, b, k)[0],
        lambda a, b: plain_kneighbors(a, b, k)[0],
        a,
        b,
    )


@pytest.mark.parametrize("metric", ["euclidean", "seuclidean", "mahalanobis", "cosine"])
def test_neighbours_among_the_rows_themselves(metric):
    def from_the_matrix(x):
        matrices = torch.stack([skdist.pairwise_distances(item, metric=metric) for item in x])
        return matrices.topk(3, largest=False)[0][..., 1:]

    search = partial(skdist.torch.kneighbors, n_neighbors=2, metric=metric)
    assert_agree(lambda x: search(x)[0], from_the_matrix, *leaves((2, 9, 3)))


def test_a_chamfer_loss_keeps_nothing_larger_than_its_rows():
    a, b = leaves((2, 3000, 3), (2, 3000, 3), dtype=torch.float32)
    with torch.profiler.profile(profile_memory=True) as profile:
        skdist.torch.kneighbors(a, b, 1)[0].mean().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= a.nbytes
    assert b.grad.any()


def test_a_users_metric_gets_its_own_p():
    metric, (a, b) = skdist.Metric(lambda x, y, p: p * abs(x - y)), leaves((4, 3), (5, 3))
    for p in (2, 3):
        assert_agree(
            partial(skdist.torch.cdist, p=p, metric=metric),
            lambda a, b, p=p: p * torch.cdist(a, b, 1),
            a,
            b,
        )


def test_empty_results_have_empty_gradients():
    for function, shape in [
        (lambda x: skdist.torch.kneighbors(x, None, 2)[0], (0, 4, 3)),
        (partial(skdist.torch.pdist, metric="seuclidean"), (1, 3)),
    ]:
        [x] = leaves(shape)
        assert torch.equal(penalty_gradients(function, x)[0], torch.zeros_like(x))


def test_a_finished_step_keeps_no_tensor_alive():
    x = leaves((9, 3))[0] * 2
    distances = skdist.torch.pdist(x, metric="mahalanobis")
    loss, references = distances.sum(), [weakref.ref(each) for each in (x, distances)]
    del x, distances
    loss.backward()
    assert [each() for each in references] == [None, None]


def test_bad_input():
    a, b = leaves((4, 3), (5, 3))
    with rejected("n_neighbors", r"\b5\b"):
        skdist.torch.kneighbors(a, b, 6)
    with rejected("x2", "NaN"):
        skdist.torch.kneighbors(a, b * torch.nan)
    with rejected("no gradient", "detach"):
        skdist.torch.kneighbors(a, b, metric="hamming")
    with rejected("cosine", "'p'"):
        skdist.torch.cdist(a, b, 3, metric="cosine")
    with rejected("cosine"):
        skdist.torch.pdist(a, metric="cosin")


@for_each([*SMOOTH_PLAIN_CASES, Case("euclidean", ("boxsize",))])
def test_the_paired_gradient_is_the_diagonal_of_the_matrixs(case):
    a, b, params = leaves_for(case, 25, 25, 19)
    paired = partial(skdist.paired_distances, metric=case.metric, **params)
    expected = value_and_gradients(
        lambda a, b: skdist.pairwise_distances(a, b, case.metric, **params).diagonal(), a, b
    )
    actual = value_and_gradients(paired, a, b)
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-12)
    general = value_and_gradients(partial(paired, working_memory=0.01), a, b)
    assert_same_bits(*([each.detach().numpy() for each in found] for found in (actual, general)))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_paired_gradient_at_any_scale(scale):
    a = (torch.tensor([[3.0, 4.0], [0.0, 0.0]]) * scale).requires_grad_()
    skdist.paired_distances(a, torch.zeros(2, 2)).sum().backward()
    torch.testing.assert_close(a.grad, torch.tensor([[0.6, 0.8], [0, 0]]))


@pytest.mark.parametrize(
    ("case", "padding"),
    [
        (case, padding)
        for case in SMOOTH_PLAIN_CASES
        for padding in (0, np.nan, np.inf)
        if padding or case.metric != "aitchison"  # It refuses a zero.
    ],
    ids=str,
)
def test_a_row_that_the_loss_does_not_read_changes_nothing(case, padding):
    XA, XB, params = interior(case, 30, 140, 19)
    grad = normal(30, 140)
    grad[3], grad[:, 5] = 0, 0
    expected = skdist.cdist_backward(grad, XA, XB, case.metric, **params)
    XA[3], XB[5] = padding, padding
    if case.metric == "haversine" and padding == np.inf:
        with pytest.warns(match="degrees"):
            actual = skdist.cdist_backward(grad, XA, XB, case.metric)
    else:
        actual = skdist.cdist_backward(grad, XA, XB, case.metric, **params)
    for got, wanted in zip(actual, expected):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-12 * abs(wanted).max())
    assert not (actual[0][3].any() or actual[1][5].any())


@pytest.mark.parametrize("derivatives", [value_and_gradients, penalty_gradients])
def test_a_padding_row_under_cosine(derivatives):
    def padded(a, b):
        return skdist.torch.cdist(torch.cat([a, 0 * a[:1]]), b, metric="cosine")[:-1]

    tensors = leaves((4, 20), (5, 20))
    expected = derivatives(partial(skdist.torch.cdist, metric="cosine"), *tensors)
    torch.testing.assert_close(derivatives(padded, *tensors), expected)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock", "cosine"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_overflow_that_the_loss_reads_reaches_the_gradients(metric, bad):
    XA, XB, grad = normal(30, 20), normal(40, 20, seed=1), normal(30, 40, seed=2)
    grad[3, 5] = bad
    for gradient, row in zip(skdist.cdist_backward(grad, XA, XB, metric), (3, 5)):
        assert np.flatnonzero(~np.isfinite(gradient).all(1)).tolist() == [row]
    XB[5, 0] = np.nan if metric == "cityblock" else bad  # Its slope at infinity is 1.
    assert not np.isfinite(skdist.cdist_backward(1, XA, XB, metric)[0]).all(1).any()


@pytest.mark.parametrize("metric", ["mahalanobis", "hellinger"])
def test_the_backward_pass_neither_validates_nor_estimates_again(metric, monkeypatch):
    x = leaves((9, 3))[0].abs()
    expected = value_and_gradients(partial(skdist.pdist, metric=metric), x)
    distances = skdist.pdist(x, metric)
    monkeypatch.setattr(operation, "make_problem", None)
    monkeypatch.setattr(np.linalg, "eigvalsh", None)
    weights = torch.from_numpy(normal(36, seed=9))
    torch.testing.assert_close(torch.autograd.grad(distances, x, weights), expected[1:])


def test_checkpointing_and_a_second_backward_pass():
    def loss(a, b):
        return skdist.torch.cdist(a.sin(), b, metric="cosine")

    def checkpointed(a, b):
        return torch.utils.checkpoint.checkpoint(loss, a, b, use_reentrant=False)

    a, b = leaves((4, 3), (5, 3))
    assert_agree(checkpointed, loss, a, b)
    total = loss(a, b).sum()
    first, second = (torch.autograd.grad(total, a, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_pytorchs_threads_do_the_work_of_a_training_step(monkeypatch):
    a, b = leaves((600, 100), (500, 100))
    expected = value_and_gradients(partial(skdist.cdist, n_jobs=1), a, b)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    if torch_threads.find_parallel_region():  # Not every build of PyTorch has OpenMP.
        monkeypatch.setattr(threads._pool, "start", None)
    actual = value_and_gradients(partial(skdist.cdist, n_jobs=2), a, b)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    monkeypatch.setattr(backward_loop.BackwardLoop, "__call__", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        value_and_gradients(partial(skdist.cdist, n_jobs=2), a, b)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This platform cannot fork.")
def test_a_forked_child_does_not_wait_for_pytorchs_threads():
    code = """
        import os, signal, torch, skdist
        torch.set_num_threads(2)
        x = torch.ones(600, 100, dtype=torch.float64, requires_grad=True)
        y = torch.zeros(500, 100, dtype=torch.float64)
        skdist.cdist(x, y, n_jobs=2)
        if not os.fork():
            signal.alarm(60)
            os._exit(int(skdist.cdist(x, y, n_jobs=2)[-1, -1].item()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code) == "10"


def loss_curve(distances, is_compiled=False):
    digits = torch.from_numpy(load_digits().data / 16).float()
    generator = torch.Generator().manual_seed(0)
    layers = [(torch.randn(shape, generator=generator) / 8) for shape in ((64, 48), (48, 24))]
    optimiser = torch.optim.SGD([each.requires_grad_() for each in layers], lr=0.2)

    def loss_of(views):
        first, second = (views @ layers[0]).tanh() @ layers[1]
        return cross_entropy(distances(first, second) * -5, torch.arange(len(first)))

    if is_compiled:
        loss_of = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    curve = []
    for _ in range(40):
        batch = digits[torch.randperm(len(digits), generator=generator)[:96]]
        loss = loss_of(batch + 0.1 * torch.randn((2, *batch.shape), generator=generator))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return np.array(curve)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_a_model_follows_the_loss_curve_of_its_plain_twin(metric, is_compiled):
    plain = torch.cdist if metric == "euclidean" else lambda a, b: 1 - normalize(a) @ normalize(b).T
    expected = loss_curve(plain)
    assert expected[-5:].mean() < 0.75 * expected[:5].mean()
    actual = loss_curve(partial(skdist.torch.cdist, metric=metric), is_compiled)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_one_neighbour_in_a_batch_keeps_the_rules_for_ties_and_nan():
    a, b = torch.zeros(2, 1, 1), torch.tensor([[[2.0], [1], [-1]], [[torch.nan], [3], [-3]]])
    distances, indices = skdist.torch.kneighbors(a[:1], b[:1], 1)
    assert (distances.tolist(), indices.tolist()) == ([[[1]]], [[[1]]])
    distances, indices = skdist.torch.kneighbors(a, b, 1, metric="nan_euclidean")
    assert (distances.tolist(), indices.tolist()) == ([[[1]], [[3]]], [[[1]], [[1]]])


@pytest.mark.parametrize("reduce", ["mean", "min", "logsumexp"])
def test_a_step_of_a_reduction_validates_once(reduce, monkeypatch):
    problems = []

    def counted(*arguments, **keywords):
        problems.append(make_problem(*arguments, **keywords))
        return problems[-1]

    monkeypatch.setattr(operation, "make_problem", counted)
    x, y, vector = leaves((4, 3), (5, 3), (5,))
    name = "weights" if reduce == "mean" else "offsets"
    skdist.pairwise_reduce(x, y, reduce, **{name: vector}).sum().backward()
    assert len(problems) == 1
    assert all(each.grad.any() for each in (x, y, vector))


def test_the_first_job_of_a_team_runs_on_the_calling_thread(monkeypatch):
    if not torch_threads.find_parallel_region():
        pytest.skip("This build of PyTorch has no OpenMP.")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    first, second = [], []
    jobs = [lambda seen=seen: seen.append(threading.get_ident()) for seen in (first, second)]
    for _ in range(50):
        assert torch_threads.run_on_team(jobs)
    assert first == [threading.get_ident()] * 50
    assert len(second) == 50
    assert threading.get_ident() not in second


def test_ctrl_c_stops_both_passes_on_pytorchs_threads():
    code = """
        import os, signal, threading, time, torch, skdist
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(4)
        sent = []

        def press():
            sent.append(time.monotonic())
            os.kill(os.getpid(), signal.SIGINT)

        def forward(n, d):
            x, y = torch.rand(2, n, d, generator=torch.Generator().manual_seed(0))
            # A general power is slow, so each pass would take seconds if nothing stopped it.
            return skdist.cdist(x.requires_grad_(), y, "minkowski", p=2.7, n_jobs=2)

        def delay_of(call):
            threading.Timer(0.2, press).start()
            try:
                call()
            except KeyboardInterrupt:
                return time.monotonic() - sent.pop()
            raise AssertionError("The call was not interrupted.")

        # Compilation is outside the promise, so this has rows enough to need the same kernels.
        expected = forward(1100, 70)
        expected.sum().backward()
        delays = [delay_of(lambda: forward(5000, 1000)) for _ in range(4)]
        loss = forward(2500, 1000).sum()
        delays.append(delay_of(loss.backward))
        assert max(delays) < 1, delays
        assert torch.equal(forward(1100, 70), expected)
        print("ok")
    """
    assert run_python(code) == "ok"
