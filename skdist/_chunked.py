"""A matrix that is too large to hold, a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import DTypeLike

from skdist._backends.dispatch import select_engine
from skdist._core.problem import PAIRWISE, Call, Problem
from skdist._core.requests import Engine, Matrix
from skdist._core.validation import make_problem
from skdist._inputs.dask_array import refuse_dask
from skdist._metrics import PRECOMPUTED
from skdist._ops.entry import make_call
from skdist._ops.operation import solve
from skdist._ops.pytorch.tensors import as_guest, to_arrays, untraced
from skdist._utils.chunking import gen_slices, length
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.reporting import progress_bar


def _check_reduced(reduced: Any, n_rows: int) -> None:
    if reduced is None:
        return
    parts = reduced if isinstance(reduced, tuple) else (reduced,)
    if any(isinstance(part, tuple) or not hasattr(part, "__iter__") for part in parts):
        raise TypeError(
            f"reduce_func returned {reduced!r}. Expected sequence(s) of length {n_rows}."
        )
    lengths = tuple(part.shape[0] if getattr(part, "shape", ()) else len(part) for part in parts)
    if set(lengths) - {n_rows}:
        got = lengths if isinstance(reduced, tuple) else lengths[0]
        raise ValueError(
            f"reduce_func returned object of length {got}. Expected same length as input: {n_rows}."
        )


def _begin(call: Call, X: Any, Y: Any) -> tuple[Problem, Engine]:
    with as_guest(X, Y):
        problem = make_problem(call.with_options(progress=False), *to_arrays({"X": X, "Y": Y}))
    return problem, select_engine(problem)


def _chunk(problem: Problem, engine: Engine, rows: slice, inputs: tuple[Any, Any]) -> Any:
    with as_guest(*inputs) as to_kind:
        return to_kind(solve(problem, Matrix(rows), engine=engine))


def _chunks(
    problem: Problem, engine: Engine, reduce_func: Any, progress: bool, inputs: tuple[Any, Any]
) -> Iterator[Any]:
    n, m = problem.n_rows, problem.n_columns
    # Eight bytes an entry whatever the dtype, so that the chunks are those of scikit-learn.
    step = n if problem.spec is PRECOMPUTED else max(problem.options.budget // (8 * m), 1)
    with progress_bar(progress, n * m) as report:
        for rows in gen_slices(0, n, step):
            chunk = untraced(_chunk, problem, engine, rows, inputs)
            if reduce_func is not None:
                chunk = reduce_func(chunk, rows.start)
                _check_reduced(chunk, length(rows))
            report(length(rows) * m)
            yield chunk
            del chunk  # It would otherwise stay in memory while the next one is computed.


@with_shared_docs
def pairwise_distances_chunked(
    X: Any,
    Y: Any = None,
    *,
    reduce_func: Callable[..., Any] | None = None,
    metric: Any = "euclidean",
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Iterator[Any]:
    """Generate the matrix of :func:`pairwise_distances` in chunks of rows, to the bit.

    Each chunk takes at most ``working_memory``, but has at least one row.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n, n_features)
        The first rows.
    Y : array-like, sparse matrix or DataFrame of shape (m, n_features), default=None
        The second rows. None means ``X`` again.
    reduce_func : callable, default=None
        Called as ``reduce_func(chunk, first_row)``, and its result is generated in place of the
        chunk. It returns None, something with an entry for each row, or a tuple of such things.
    {metric}
    {options}
    {params}

    Returns
    -------
    generator
        Arrays of shape (rows, m), or what ``reduce_func`` makes of them.

    Examples
    --------
    >>> from skdist import pairwise_distances_chunked
    >>> farthest = lambda chunk, first_row: chunk.max(axis=1)
    >>> list(pairwise_distances_chunked([[0], [1], [5]], reduce_func=farthest))
    [array([5., 4., 5.])]
    """
    options = dtype, method, device, n_jobs, working_memory, progress
    ensure_all_finite = params.pop("ensure_all_finite", True)  # scikit-learn passes it on too.
    call = make_call(metric, params, options, PAIRWISE, ensure_all_finite).with_own_params()
    advice = "pairwise_distances gives a lazy array, whose blocks Dask can reduce."
    refuse_dask("pairwise_distances_chunked", advice, X=X, Y=Y)
    if reduce_func is not None and not callable(reduce_func):
        raise TypeError(f"reduce_func must be a function or None, got {reduce_func!r}.")
    problem, engine = untraced(_begin, call, X, Y)
    return _chunks(problem, engine, reduce_func, call.options.progress, (X, Y))
