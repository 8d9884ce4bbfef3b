"""The public function that computes a matrix a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import DTypeLike

from skdist._backends.dispatch import select_engine
from skdist._core.problem import PAIRWISE, Call
from skdist._core.requests import Matrix
from skdist._core.validation import make_problem
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.types import ArrayInput
from skdist._metrics import PRECOMPUTED, MetricArgument
from skdist._ops.entry import make_call
from skdist._ops.operation import solve
from skdist._ops.pytorch.compat import untraced
from skdist._ops.pytorch.tensors import as_guest, to_arrays
from skdist._utils.chunking import gen_slices, length
from skdist._utils.docstrings import with_shared_docs
from skdist._utils.options import RawOptions
from skdist._utils.reporting import progress_bar

_ENTRY_BYTES = 8
"""scikit-learn sizes its chunks for float64 whatever the dtype, and ours have the same rows."""


def _length_of(part: Any) -> int:
    """Return the number of rows of a sequence, an array or a sparse matrix, which has no len."""
    shape = getattr(part, "shape", ())
    return shape[0] if shape else len(part)


def _check_reduced(reduced: object, n_rows: int) -> None:
    """Raise, in scikit-learn's words, unless ``reduce_func`` gave an entry for each row or None."""
    if reduced is None:
        return
    parts = reduced if isinstance(reduced, tuple) else (reduced,)
    if any(isinstance(part, tuple) or not hasattr(part, "__iter__") for part in parts):
        raise TypeError(
            f"reduce_func returned {reduced!r}. Expected sequence(s) of length {n_rows}."
        )
    lengths = tuple(_length_of(part) for part in parts)
    if any(part_length != n_rows for part_length in lengths):
        got = lengths if isinstance(reduced, tuple) else lengths[0]
        raise ValueError(
            f"reduce_func returned object of length {got}. Expected same length as input: {n_rows}."
        )


class _ChunkedMatrix:
    """A matrix whose inputs have been checked, and whose rows are computed when they are wanted."""

    def __init__(self, call: Call, X: ArrayInput, Y: ArrayInput | None) -> None:
        self._inputs = (X, Y)
        self._shows_progress = call.options.progress
        with as_guest(X, Y):
            X, Y = to_arrays({"X": X, "Y": Y})
            # One bar covers all the chunks, so a chunk shows none of its own.
            self._problem = make_problem(call.with_options(progress=False), X, Y)
        self._engine = select_engine(self._problem)

    def _rows_per_chunk(self) -> int:
        problem = self._problem
        if problem.spec is PRECOMPUTED:
            return problem.n_rows
        return max(problem.options.budget // (_ENTRY_BYTES * problem.n_columns), 1)

    def _compute(self, rows: slice) -> Any:
        """Return some rows of the matrix, as the same kind of array as the inputs."""
        with as_guest(*self._inputs) as to_input_kind:
            return to_input_kind(solve(self._problem, Matrix(rows), engine=self._engine))

    def chunks(self, reduce_func: Callable[..., Any] | None) -> Iterator[Any]:
        """Yield each chunk of rows, or what ``reduce_func`` makes of it."""
        n, m = self._problem.n_rows, self._problem.n_columns
        with progress_bar(self._shows_progress, n * m) as report:
            for rows in gen_slices(0, n, self._rows_per_chunk()):
                chunk = untraced(self._compute, rows)
                if reduce_func is not None:
                    chunk = reduce_func(chunk, rows.start)
                    _check_reduced(chunk, length(rows))
                report(length(rows) * m)
                yield chunk
                del chunk  # It would otherwise stay in memory while the next one is computed.


@with_shared_docs
def pairwise_distances_chunked(
    X: ArrayInput,
    Y: ArrayInput | None = None,
    *,
    reduce_func: Callable[..., Any] | None = None,
    metric: MetricArgument = "euclidean",
    dtype: DTypeLike | None = None,
    method: str = "auto",
    device: str = "auto",
    n_jobs: int | None = None,
    working_memory: float | None = None,
    progress: bool = False,
    **params: Any,
) -> Iterator[Any]:
    """Generate the matrix of :func:`pairwise_distances` in chunks of rows.

    Stacked, the chunks equal that matrix exactly. Each chunk takes at most ``working_memory``, but
    has at least one row.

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
    options = RawOptions(
        dtype=dtype,
        method=method,
        device=device,
        n_jobs=n_jobs,
        working_memory=working_memory,
        progress=progress,
    )
    ensure_all_finite = params.pop("ensure_all_finite", True)  # scikit-learn passes it on too.
    call = make_call(metric, params, options, PAIRWISE, ensure_all_finite)
    call = call.with_own_params()
    advice = "pairwise_distances gives a lazy array, whose blocks Dask can reduce."
    refuse_dask("pairwise_distances_chunked", advice, X=X, Y=Y)
    if reduce_func is not None and not callable(reduce_func):
        raise TypeError(f"reduce_func must be a function or None, got {reduce_func!r}.")
    # This function is no generator itself, so that bad input raises at once.
    matrix = untraced(_ChunkedMatrix, call, X, Y)
    return matrix.chunks(reduce_func)
