"""Under PyTorch's compiler, transforms and tracers, a call is right or raises a clear error."""

import io
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import skdist
import skdist.torch
from gradient_cases import SMOOTH_PLAIN_CASES
from helpers import rejected, run_python
from registry import PLAIN_CASES, for_each
from skdist._ops.pytorch.operators import TorchCall
from torch_cases import assert_agree, leaves, leaves_for, plain_cdist

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")

DROP_INS = {
    "torch.cdist": partial(skdist.torch.cdist, metric="cosine"),
    "torch.pdist": lambda a, b: skdist.torch.pdist(a * b, 3),
    "torch.kneighbors": lambda a, b: skdist.torch.kneighbors(a, b, 2, metric="minkowski", p=3)[0],
}
CALLS = DROP_INS | {
    "cdist": skdist.cdist,
    "pdist": lambda a, b: skdist.pdist(a * b, "mahalanobis"),
    "pairwise": skdist.pairwise_distances,
    "paired": skdist.paired_distances,
    "backward": lambda a, b: skdist.cdist_backward(1, a, b)[1],
    "kneighbors": lambda a, b: skdist.kneighbors(a, b, 2)[0],
    "argmin": skdist.pairwise_distances_argmin,
    "argmin_min": lambda a, b: skdist.pairwise_distances_argmin_min(a, b)[1],
    "fit_transform": lambda a, b: skdist.PairwiseDistanceTransformer().fit_transform(a * b),
}
NEED_VALUES = {
    "radius": lambda a, b: a * skdist.radius_neighbors(a, b, 2).nnz,
    "chunked": lambda a, b: torch.cat(list(skdist.pairwise_distances_chunked(a, b))),
    "equal": lambda a, b: a * skdist.equal(a, b),
    "fit": lambda a, b: skdist.PairwiseDistanceTransformer().fit(b).transform(a),
    "search": lambda a, b: skdist.NearestNeighbors().fit(b).kneighbors(a)[0],
    "graph": lambda a, b: a * skdist.kneighbors_graph(a, 2).nnz,
    "out": lambda a, b: skdist.cdist(a, b, out=a.new_empty(6, 6)),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def describe(**fields):
    return TorchCall(**fields).to_text()


def rows():
    return [each.detach() for each in leaves((3, 6, 4), (6, 4))]


@pytest.mark.parametrize("name", CALLS)
def test_a_transform_or_a_trace_gives_the_eager_result(name):
    function, (batch, b) = CALLS[name], rows()
    expected = torch.stack([function(a, b) for a in batch])
    torch.testing.assert_close(torch.vmap(function, (0, None))(batch, b), expected)
    _, beside = torch.func.grad(lambda a: (a.sum(), function(a, b)), has_aux=True)(batch[1])
    torch.testing.assert_close(beside, expected[1])
    torch.testing.assert_close(
        torch.jit.trace(function_of(name), (batch[0], b))(batch[1], b), expected[1]
    )
    with torch.autocast("cpu"), torch.inference_mode():
        torch.testing.assert_close(function(batch[1], b), expected[1])


def function_of(name):
    """The tracer takes only a plain function."""
    calls = CALLS | NEED_VALUES
    return lambda a, b: calls[name](a, b)  # noqa: PLW0108


@pytest.mark.parametrize("name", NEED_VALUES)
def test_a_call_that_needs_values_says_so(name):
    function, (batch, b) = function_of(name), rows()
    with rejected("cannot run under", error=RuntimeError):
        torch.vmap(function)(batch, batch + 1)
    with rejected("cannot run under", error=RuntimeError):
        torch.jit.trace(function, (batch[0], b))


@pytest.mark.parametrize("name", CALLS)
def test_a_recorded_graph_is_right_or_refused(name):
    function, (batch, b) = function_of(name), rows()
    if name in DROP_INS:
        graph = make_fx(function)(batch[0], b)
        torch.testing.assert_close(graph(batch[1], b), function(batch[1], b))
    else:
        with rejected("cannot run under", error=RuntimeError):
            make_fx(function)(batch[0], b)


def test_every_function_may_be_a_processs_first_call_under_the_compiler():
    code = f"""
        import sys, torch, warnings, skdist
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from test_torch_transforms import CALLS, NEED_VALUES, function_of, rows
        from torch._dynamo import convert_frame
        warnings.filterwarnings("error", "Dynamo")
        batch, b = rows()

        def step(a, b):
            a = a.detach().requires_grad_()
            (skdist.cdist(a, b).sum() + skdist.torch.kneighbors(a, b)[0].sum()).backward()
            return a.grad

        for function in [step, *map(function_of, NEED_VALUES | CALLS)]:
            torch.compiler.reset()
            found = torch.compile(function, backend="eager")(batch[0], b)
            torch.testing.assert_close(found, function(batch[0], b))
            seen = [code().co_filename for code in convert_frame.input_codes.seen if code()]
            assert not [file for file in seen if "skdist_kernels" in file or "numba" in file]
        print("ok")
    """
    assert run_python(code) == "ok"


@pytest.mark.parametrize("name", DROP_INS)
def test_the_drop_ins_compile_whole(name):
    function = function_of(name)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_agree(compiled, function, *leaves((2, 6, 4), (6, 4)))
    assert_agree(compiled, function, *leaves((3, 7, 5), (7, 5)))


def test_transforms_inside_a_compiled_function():
    def per_item(distances):
        gradient = torch.func.grad(lambda a, b: distances(a, b).square().sum())
        return torch.vmap(gradient, (0, None))

    compiled = torch.compile(per_item(skdist.torch.cdist), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*rows()), per_item(plain_cdist)(*rows()))


def test_a_compiled_function_follows_its_parameters():
    def function(a, b, p, k):
        return skdist.torch.kneighbors(a, b, k, metric="minkowski", p=p)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for numbers in [(1.0, 2), (3.0, 3), (2.0, 4)]:
        torch.testing.assert_close(compiled(*rows(), *numbers), function(*rows(), *numbers))


def test_an_array_as_a_parameter_breaks_the_graph():
    function = partial(skdist.torch.cdist, w=torch.arange(4.0))
    assert_agree(torch.compile(function, backend="aot_eager"), function, *leaves((5, 4), (6, 4)))


def test_a_tensor_as_a_parameter_is_a_constant():
    (batch, b), w = rows(), torch.arange(4.0)
    actual = torch.func.grad(lambda a: skdist.cdist(a, b, w=w).sum())(batch)
    expected = torch.func.grad(lambda a: plain_cdist(a * w.sqrt(), b * w.sqrt()).sum())(batch)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)
    with rejected(r"\bw\b", "constant", error=RuntimeError):
        torch.vmap(lambda w: skdist.cdist(b, b, w=w))(b.abs())
    with rejected(r"\bw\b", "constant", error=RuntimeError):
        torch.jit.trace(lambda w: skdist.torch.cdist(b, b, w=w), w)


@pytest.mark.parametrize("name", DROP_INS)
def test_a_saved_graph_is_differentiable(name):
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return DROP_INS[name](a, b)

    batch, b = rows()
    traced, exported = io.BytesIO(), io.BytesIO()
    torch.jit.save(torch.jit.trace(Model(), (batch[0], b)), traced)
    torch.export.save(torch.export.export(Model(), (batch[0].clone(), b)), exported)
    traced.seek(0), exported.seek(0)
    for loaded in torch.jit.load(traced), torch.export.load(exported).module():
        assert_agree(loaded, DROP_INS[name], *leaves((6, 4), (6, 4)))


@pytest.mark.parametrize("name", DROP_INS)
def test_autocast_gives_float32(name):
    a, b = leaves((6, 4), (6, 4), dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        actual = DROP_INS[name](a, b)
        compiled = torch.compile(function_of(name), backend="aot_eager", fullgraph=True)(a, b)
    assert actual.dtype == torch.float32
    assert torch.equal(actual, compiled)
    assert torch.equal(actual.bfloat16(), DROP_INS[name](a, b))
    assert not torch.equal(actual.bfloat16().float(), actual)


@for_each(PLAIN_CASES)
def test_opcheck_of_every_metric(case):
    a, b, params = leaves_for(case, 9, 8, 3) if case in SMOOTH_PLAIN_CASES else (*rows(), {})
    numbers = {name: each for name, each in params.items() if isinstance(each, float)}
    call = describe(kind="cdist", metric=case.metric, params=numbers, method="auto")
    torch.library.opcheck(torch.ops.skdist.distances, (call, a, b))


def test_opcheck_of_every_operator():
    ops, (a, b, grad) = torch.ops.skdist, leaves((2, 5, 3), (4, 3), (2, 5, 4))
    call = partial(describe, metric="cosine", params={}, method="auto")
    x, y, g = (each.detach() for each in (a, b, grad))
    for operator, *arguments in [
        (ops.distances, call(kind="pdist"), a, None),
        (ops.kneighbors, call(kind="kneighbors", k=2), a, b),
        (ops.kneighbors, call(kind="kneighbors", k=2, is_alone=True), a, None),
        (ops.vjp, call(kind="cdist"), "xy", grad, None, a, b),
        (ops.jvp, call(kind="cdist"), x, None, x, y),
        (ops.hvp, call(kind="cdist"), "y", g, x, y, x, y),
        (ops.minkowski, [a, b], 2.0, "auto"),
    ]:
        torch.library.opcheck(operator, tuple(arguments))


def test_the_released_operators():
    a, b, grad = leaves((5, 3), (4, 3), (5, 4))
    distances = torch.ops.skdist.minkowski([a, b], 3.0, "auto")
    gradients = torch.ops.skdist.minkowski_backward("xy", grad, distances, [a, b], 3.0, "auto")
    expected = torch.cdist(a, b, 3)
    torch.testing.assert_close(distances, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, (a, b), grad))
    torch.testing.assert_close(torch.ops.skdist.minkowski([a], 1.0, "auto"), torch.pdist(a, 1))


def positive(rows):
    """Select a number of rows that the compiler cannot know."""
    return rows[rows[:, 0] > 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: skdist.torch.kneighbors(a, positive(b), 2)[0],
        lambda a, b: skdist.torch.kneighbors(torch.stack([a, 2 * a]), positive(b), 1)[0],
        lambda a, b: skdist.torch.kneighbors(a, torch.stack([positive(b)] * 2), 2)[0],
        lambda a, b: skdist.torch.kneighbors(positive(a), b, 2)[0],
        lambda a, b: skdist.torch.kneighbors(positive(a * b), None, 2)[0],
        lambda a, b: skdist.torch.cdist(positive(a), positive(b)),
        lambda a, b: skdist.torch.pdist(positive(a * b)),
    ],
    ids=[
        "references",
        "batched queries",
        "batched references",
        "queries",
        "alone",
        "cdist",
        "pdist",
    ],
)
def test_a_graph_with_a_number_of_rows_that_depends_on_the_data(function):
    def loss(a, b):
        return function(a, b).sin().sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
        assert_agree(compiled, loss, *leaves((20, 3), (20, 3)))


def test_the_compiler_traces_no_backward_rule():
    def step(a, b):
        a = a.detach().requires_grad_()
        loss = skdist.cdist(a, b).sum() + skdist.pairwise_reduce(a, b, "min").sum()
        [slope] = torch.autograd.grad(loss, a, create_graph=True)
        slope.square().sum().backward()
        return a.grad

    batch, b = rows()
    torch.testing.assert_close(torch.compile(step, backend="eager")(batch[0], b), step(batch[0], b))
    seen = [code() for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    assert "step" in {code.co_name for code in seen}
    assert not {code.co_name for code in seen} & {"vjp_rule", "needed_gradients", "saved"}


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="PyTorch lacks the tag.")
def test_every_operator_is_kept_out_of_cuda_graphs():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("skdist::")]
    assert {"skdist::distances", "skdist::minkowski", "skdist::minkowski_backward"} < set(names)
    for name in names:
        operator = getattr(torch.ops.skdist, name.removeprefix("skdist::")).default
        assert torch.Tag.cudagraph_unsafe in operator.tags
