"""Calls on streams of the user's own: no memory is freed early, and the choice of stream stays."""

import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest

import skdist
from gpus import get, put
from helpers import assert_same_bits
from samples import normal

X = normal(40, 5, dtype=np.float32)
Y = normal(70, 5, dtype=np.float32, seed=1)


def new_stream(gpu):
    with gpu.selected():
        return gpu.xp.cuda.Stream(non_blocking=True)


def wait_for_current_stream(gpu):
    with gpu.selected():
        gpu.xp.cuda.get_current_stream().synchronize()


def transformer_with_resident_rows():
    model = skdist.PairwiseDistanceTransformer(device="cuda").fit(Y)
    model.transform(X)
    return model, model.transform


def search_with_resident_rows():
    model = skdist.NearestNeighbors(device="cuda").fit(Y)
    return model, model.kneighbors


def drop_everything(model):
    vars(model).clear()


def append_and_search(model):
    model.partial_fit(Y + 1).kneighbors(X)


@pytest.mark.parametrize(
    ("fitted", "drop_rows"),
    [
        (transformer_with_resident_rows, lambda model: model.fit(Y + 1)),
        (transformer_with_resident_rows, drop_everything),
        (search_with_resident_rows, lambda model: model.fit(Y + 1)),
        (search_with_resident_rows, drop_everything),
        (search_with_resident_rows, append_and_search),
    ],
    ids=["transformer refit", "transformer deleted", "refit", "deleted", "grown"],
)
def test_fitted_rows_outlive_the_streams_that_read_them(gpu, fitted, drop_rows):
    model, query = fitted()
    queries = put(gpu, X)
    expected = get(gpu, query(queries))
    streams = [new_stream(gpu), new_stream(gpu)]
    results = []
    for stream in streams:
        with gpu.selected(), stream:
            results.append(query(queries))

    drop_rows(model)
    gc.collect()
    # The pool would give these the memory of the old rows.
    overwriting = [put(gpu, np.full_like(Y, 1000)) for _ in range(20)]
    wait_for_current_stream(gpu)

    for stream, result in zip(streams, results, strict=True):
        with gpu.selected(), stream:
            assert_same_bits(get(gpu, result), expected)
    del overwriting


def test_fitted_rows_outlive_a_call_that_was_interrupted(emulated, monkeypatch):
    model, query = search_with_resident_rows()
    launch = emulated.launch

    def launch_and_interrupt(kernel, *arguments):
        launch(kernel, *arguments)
        if kernel.name == "nearest":
            raise KeyboardInterrupt

    monkeypatch.setattr(emulated, "launch", launch_and_interrupt)
    with emulated.selected(), new_stream(emulated), pytest.raises(KeyboardInterrupt):
        query(X)
    used = emulated.cuda.used
    drop_everything(model)
    gc.collect()
    assert emulated.cuda.used <= used - Y.nbytes
    assert not emulated.cuda.races


def test_a_fitted_call_keeps_only_the_events_of_unfinished_work(emulated):
    _, query = search_with_resident_rows()

    def count_events():
        query(X[:1])
        gc.collect()
        return sum(type(each).__name__ == "Event" for each in gc.get_objects())

    counts = [count_events() for _ in range(4)]
    assert counts[1] == counts[3]


def test_a_forked_child_does_not_wait_for_its_parents_streams(emulated, monkeypatch):
    model, query = search_with_resident_rows()
    query(X)
    waits = []
    event = SimpleNamespace(done=False, synchronize=lambda: waits.append(1))
    monkeypatch.setattr(emulated, "record_event", lambda: event)
    query(put(emulated, X))
    waits.clear()
    with monkeypatch.context() as as_child:
        as_child.setattr(os, "getpid", lambda: -1)
        drop_everything(model)
        gc.collect()
    assert not waits


class Lender:
    """Another library's stream and memory, as the adapter for PyTorch lends them."""

    def __init__(self, stream):
        self._stream = stream

    def __cuda_stream__(self):
        return 0, self._stream.ptr


def borrow(gpu, rows):
    other = new_stream(gpu)
    with gpu.borrowing(Lender(other)):
        assert gpu.xp.cuda.get_current_stream().ptr == other.ptr


def fail_while_borrowing(gpu, rows):
    other = new_stream(gpu)
    with pytest.raises(ZeroDivisionError), gpu.borrowing(Lender(other)):
        raise ZeroDivisionError


CALLS_THAT_CHANGE_THE_STREAM = {
    "seuclidean": lambda gpu, rows: skdist.pdist(rows, "seuclidean"),
    "mahalanobis": lambda gpu, rows: skdist.pdist(rows, "mahalanobis"),
    "on the cpu": lambda gpu, rows: skdist.pdist(rows, device="cpu"),
    "a function": lambda gpu, rows: skdist.pdist(rows, lambda a, b: 1.0),
    "borrowed": borrow,
    "borrowed with an error": fail_while_borrowing,
}


@pytest.mark.parametrize("call", CALLS_THAT_CHANGE_THE_STREAM)
def test_a_stream_chosen_with_use_stays_current(gpu, call):
    expected = skdist.pdist(X, device="cuda")
    chosen = new_stream(gpu)
    with gpu.selected():
        before = gpu.xp.cuda.get_current_stream()
        chosen.use()
        try:
            rows = put(gpu, X)
            CALLS_THAT_CHANGE_THE_STREAM[call](gpu, rows)
            assert gpu.xp.cuda.get_current_stream().ptr == chosen.ptr
            assert_same_bits(skdist.pdist(rows).get(stream=chosen), expected)
        finally:
            before.use()


def test_a_stream_chosen_by_a_context_is_left_at_its_end(gpu):
    with gpu.selected():
        before = gpu.xp.cuda.get_current_stream()
        with new_stream(gpu) as chosen:
            skdist.pdist(put(gpu, X), "seuclidean")
            assert gpu.xp.cuda.get_current_stream().ptr == chosen.ptr
        assert gpu.xp.cuda.get_current_stream().ptr == before.ptr
