"""On CUDA tensors skdist is PyTorch's guest. These tensors only pose as such, in the emulator."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import skdist
import skdist.torch
from helpers import rejected
from reduced import REDUCTIONS, vector_for
from samples import normal
from torch_cases import penalty_gradients, value_and_gradients


@pytest.fixture
def side_stream(emulated, monkeypatch):
    """Make a stream other than CuPy's the current one of PyTorch."""
    stream = emulated.cuda.Stream()
    current = SimpleNamespace(cuda_stream=stream.ptr)
    # Every tensor now says that it is on the GPU. Its memory is the host's, as the emulator's is.
    poses = {"is_cpu": False, "is_cuda": True, "get_device": lambda tensor: 0}
    for name, value in (poses | {"__dlpack_device__": lambda tensor: (2, 0)}).items():
        monkeypatch.setattr(torch.Tensor, name, value)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    return stream


@pytest.fixture
def produced(emulated, side_stream):
    """Give a way to make a tensor whose values are still on their way, on the side stream."""

    def produce(values):
        tensor = torch.tensor(values)
        memory = emulated.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, 0)
        side_stream.enqueue(writes=[memory])
        return tensor

    return produce


def _gradients(x, y):
    x.requires_grad_()
    return torch.autograd.grad(skdist.pairwise_distances(x, metric="cosine").sum(), x)


def _chamfer_penalty(x, y):
    leaves = x.requires_grad_(), y.requires_grad_()
    return penalty_gradients(lambda x, y: skdist.torch.kneighbors(x, y, 2)[0], *leaves)


CALLS = {
    "cdist": skdist.cdist,
    "pdist": lambda x, y: skdist.pdist(x, "mahalanobis"),
    "out": lambda x, y: skdist.cdist(x, y, out=x.new_empty(9, 7)),
    "paired": lambda x, y: skdist.paired_distances(x[:7], y),
    "chunks": lambda x, y: tuple(skdist.pairwise_distances_chunked(x, y, working_memory=2e-4)),
    "kneighbors": lambda x, y: skdist.kneighbors(x, y, 2),
    "argmin": skdist.pairwise_distances_argmin_min,
    "backward": lambda x, y: skdist.cdist_backward(1, x, y),
    "autograd": _gradients,
    "second derivatives of a search": _chamfer_penalty,
    "drop-in": skdist.torch.cdist,
    "transformer": lambda x, y: (
        skdist.PairwiseDistanceTransformer(mode="kernel").fit(y).transform(x)
    ),
    "on the cpu": lambda x, y: skdist.cdist(x, y, device="cpu"),
    "empty": lambda x, y: skdist.cdist(x[:0], y),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_uses_pytorchs_stream_and_memory(emulated, call, request):
    X, Y = normal(9, 3), normal(7, 3, seed=1)
    expected = CALLS[call](torch.tensor(X), torch.tensor(Y))
    side_stream, produced = map(request.getfixturevalue, ("side_stream", "produced"))
    results = CALLS[call](produced(X), produced(Y))
    torch.testing.assert_close(results, expected)
    assert emulated.streams_used <= {side_stream}
    assert bool(emulated.launches) != (call in ("on the cpu", "empty"))
    assert emulated.cuda.peak == 0
    # PyTorch cannot resize foreign memory, and its record_stream ignores such memory.
    parts = results if isinstance(results, tuple) else [results]
    assert all(part.untyped_storage().resizable() for part in parts)


def test_a_result_may_be_changed_in_place(produced):
    x = produced(normal(4, 3)).requires_grad_()
    distances = skdist.pdist(x)
    distances += 1
    torch.testing.assert_close(distances, torch.pdist(x) + 1)


def test_the_threads_of_the_cpu_wait_for_the_callers_stream(produced):
    X = normal(60, 3)
    result = skdist.cdist(produced(X), X, lambda a, b: abs(a - b).sum(), n_jobs=3)
    np.testing.assert_allclose(result.tolist(), skdist.cdist(X, X, "cityblock"), rtol=1e-13)


def test_blocks_shrink_when_pytorch_is_out_of_memory(produced, monkeypatch):
    x, refused, empty = produced(normal(1000, 40)), [], torch.empty

    def limited(size, **keywords):
        if isinstance(size, int) and size > 200_000:
            refused.append(size)
            raise torch.cuda.OutOfMemoryError
        return empty(size, **keywords)

    expected = skdist.cdist(x[:2], x, "cosine")
    monkeypatch.setattr(torch, "empty", limited)
    assert torch.equal(skdist.cdist(x[:2], x, "cosine"), expected)
    assert refused
    with rejected("1000, 1000", "GiB", error=MemoryError):
        skdist.cdist(x, x)


def test_an_out_that_overlaps_another_view_of_its_tensor_is_refused(produced):
    memory = produced(normal(40))
    with rejected("shares memory"):
        skdist.cdist(memory[:8].view(4, 2), np.eye(4, 2), out=memory[7:23].view(4, 4))
    skdist.cdist(memory[:8].view(4, 2), np.eye(4, 2), out=memory[8:24].view(4, 4))


def test_cuda_tensors_are_read_in_place(emulated, produced):
    x = produced(np.float32([[0.0, 0.0], [3.0, 4.5]])).requires_grad_()
    graph = skdist.radius_neighbors(x, None, 10, metric="cityblock")
    assert graph.toarray().tolist() == [[0, 7.5], [7.5, 0]]
    assert skdist.equal(x.bfloat16(), x)
    assert not skdist.equal(x.bfloat16(), x + 1)
    assert "convert" not in {kernel.name for kernel, _ in emulated.launches}


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("tensors", ["xyv", "v", "xy"])
@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_reduction_and_its_gradients_stay_on_the_gpu(emulated, reduce, tensors, device, request):
    [(name, vector)] = vector_for(reduce, 7).items()
    arrays = {"x": normal(9, 3), "y": normal(7, 3, seed=1), "v": vector}

    def derivatives(to_tensor):
        def function(*given):
            x, y, v = (arrays | dict(zip(tensors, given))).values()
            return skdist.pairwise_reduce(x, y, reduce, device=device, **{name: v})

        leaves = [to_tensor(arrays[letter]).requires_grad_() for letter in tensors]
        return value_and_gradients(function, *leaves), penalty_gradients(function, *leaves)

    expected = derivatives(torch.tensor)
    side_stream, produced = map(request.getfixturevalue, ("side_stream", "produced"))
    first, second = derivatives(produced)
    torch.testing.assert_close((first, second), expected)
    assert emulated.streams_used <= {side_stream}
    # A tensor that was made from a host array would not own its memory.
    assert all(each.untyped_storage().resizable() for each in first)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_during_the_capture_of_a_cuda_graph_is_refused(
    emulated, produced, call, monkeypatch
):
    x, y = produced(normal(9, 3)), produced(normal(7, 3, seed=1))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with rejected("CUDA graph", "outside", error=RuntimeError):
        CALLS[call](x, y)
    assert not emulated.launches
