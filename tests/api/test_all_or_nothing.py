"""A method that changes an estimator does all of its change or none, wherever it is stopped."""

import contextvars
import linecache
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import skdist
from helpers import rejected
from samples import normal
from skdist import NearestNeighbors, PairwiseDistanceTransformer

PACKAGE = str(Path(skdist.__file__).parent)


def dense(n, seed):
    return normal(n, 3, seed=seed)


def sparse_rows(n, seed):
    return sparse.csr_array(normal(n, 30, seed=seed).clip(1) - 1)


def frame(n, seed):
    return pd.DataFrame(dense(n, seed), columns=list("abc"))


def table(n, seed):
    sizes = normal(n, seed=seed)
    return pd.DataFrame({"size": sizes, "sign": np.where(sizes > 0, "plus", "minus")})


def source_of(place):
    code, line_number = place
    return linecache.getline(code.co_filename, line_number).lstrip()


def traced(action, at_line, only_in=None):
    """Run an action, and call ``at_line`` with the place of each line of skdist that it reaches.

    A place is a code object and a line number. ``only_in`` limits that to one code object.
    """

    def trace(frame, event, argument):
        code = frame.f_code
        if not (code is only_in if only_in else code.co_filename.startswith(PACKAGE)):
            return None
        # A with statement's line is reached again just before its exit runs. No code could release
        # a lock after an exception there.
        place = code, frame.f_lineno
        if event == "line" and not source_of(place).startswith("with "):
            at_line(place)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        contextvars.copy_context().run(action)
    finally:
        sys.settrace(previous)


def interrupt(action, place):
    """Raise KeyboardInterrupt when an action first gets to a place, and say whether it did."""

    def at_line(reached):
        if reached == place:
            raise KeyboardInterrupt

    try:
        traced(action, at_line, only_in=place[0])
    except KeyboardInterrupt:
        return True
    return False


def behaviour(model, queries):
    """What a user can see of an estimator: its attributes, and its answers, in a plain form."""
    learned = {name: repr(value) for name, value in vars(model).items() if name.endswith("_")}
    if not learned:
        return sorted(vars(model))
    if isinstance(model, NearestNeighbors):
        answer = model.kneighbors_graph(queries, model.n_samples_fit_, "distance")
    else:
        answer = model.transform(queries)
    answer = answer.toarray() if sparse.issparse(answer) else answer
    return sorted(vars(model)), learned, answer.shape, answer.tobytes()


def check_every_interruption(make, change, queries):
    """Interrupt ``change(model)`` at each of its lines, and return a model that it left alone."""
    before = behaviour(make(), queries)
    changed = make()
    change(changed)
    after = behaviour(changed, queries)
    assert after != before

    places, model = [], make()
    traced(lambda: change(model), places.append)
    model, n_undone = make(), 0
    for place in dict.fromkeys(places):
        was_interrupted = interrupt(lambda model=model: change(model), place)
        found = behaviour(model, queries)
        if found == after:
            model = make()
        else:
            assert was_interrupted and found == before, place
            n_undone += 1
    assert n_undone > 100
    return model


@pytest.mark.parametrize(
    ("rows", "metric"), [(dense, "euclidean"), (sparse_rows, "cosine"), (table, "gower")]
)
def test_an_interrupted_refit_of_the_search(rows, metric):
    old, new = rows(20, seed=0), rows(300, seed=1)
    check_every_interruption(
        lambda: NearestNeighbors(metric=metric).fit(old), lambda m: m.fit(new), rows(2, seed=2)
    )


def test_an_interrupted_first_fit_leaves_no_trace():
    new = frame(20, seed=1)
    check_every_interruption(NearestNeighbors, lambda m: m.partial_fit(new), frame(2, seed=2))


@pytest.mark.parametrize(
    ("rows", "stored"), [(dense, "f8"), (dense, "i1"), (sparse_rows, "f4"), (frame, "f8")]
)
def test_an_interrupted_append(rows, stored):
    first, second = (rows(n, seed=n).astype(stored) for n in (280, 5))
    lost, last, queries = rows(40, seed=1), rows(3, seed=3).astype(stored), rows(2, seed=2)

    def make():
        return NearestNeighbors(metric="euclidean").fit(first).partial_fit(second)

    check_every_interruption(make, lambda model: model.partial_fit(lost), queries)

    # An append that was given up has already written into the room behind the rows.
    places, model = [], make()
    traced(lambda: make().partial_fit(lost), places.append)
    commit = [place for place in places if "_commit(draft)" in source_of(place)][-1]
    assert interrupt(lambda: model.partial_fit(lost), commit)
    expected = behaviour(make().partial_fit(last), queries)
    assert behaviour(model.partial_fit(last), queries) == expected
    assert behaviour(pickle.loads(pickle.dumps(model)), queries) == expected


@pytest.mark.parametrize(
    ("rows", "metric", "mode", "method"),
    [
        (frame, "seuclidean", "kernel", "fit"),
        (dense, "euclidean", "connected", "fit"),
        (sparse_rows, "cosine", "knn", "fit_transform"),
        (table, "gower", "distance", "fit_transform"),
    ],
)
def test_an_interrupted_refit_of_the_transformer(rows, metric, mode, method):
    old, new = rows(12, seed=0), rows(20, seed=1)
    check_every_interruption(
        lambda: PairwiseDistanceTransformer(metric, mode=mode).fit(old),
        lambda model: getattr(model, method)(new),
        rows(2, seed=2),
    )


def test_a_fit_transform_that_fails_late_keeps_the_old_fit():
    model = PairwiseDistanceTransformer(mode="knn").fit(dense(9, seed=0))
    before = behaviour(model, dense(2, seed=2))
    with rejected("needs at least 6 fitted rows"):
        model.fit_transform(normal(3, 5))
    assert behaviour(model, dense(2, seed=2)) == before


def test_a_table_refuses_more_rows_and_stays_whole():
    model = NearestNeighbors(metric="gower").fit(table(9, seed=0))
    before = behaviour(model, table(2, seed=2))
    with rejected("cannot be appended", "call fit"):
        model.partial_fit(table(4, seed=1))
    assert behaviour(model, table(2, seed=2)) == before
