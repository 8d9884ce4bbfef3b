"""Writing a result into an array that takes values only by the slice, such as an h5py dataset."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from skdist._backends.dispatch import select_engine
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Engine, Matrix, Request
from skdist._inputs.aliasing import is_same_stored_array
from skdist._inputs.devices import on_host
from skdist._inputs.types import Array, StoredArray
from skdist._utils.chunking import gen_slices, length
from skdist._utils.reporting import progress_bar

Solve = Callable[[Problem, Request, None, Engine], Array]
"""``solve(problem, request, out, engine)`` computes a result in memory."""

_MASK_BYTES = 1
"""The size of an entry in a boolean mask over a strip."""


def _check_stored_out(out: StoredArray, shape: tuple[int, ...], problem: Problem) -> None:
    if not hasattr(type(out), "__setitem__"):
        raise ValueError(f"out is a read-only {type(out).__name__}; it must be writeable.")
    if tuple(out.shape) != shape:
        raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}.")
    for operand in (problem.x, problem.y):
        if operand.stored_array is not None and is_same_stored_array(operand.stored_array, out):
            raise ValueError("out shares memory with an input, which it would overwrite.")


def _strip_height(problem: Problem, is_condensed: bool) -> int:
    """Return how many whole rows of the result fit in the problem's memory budget."""
    entry_bytes = problem.dtype.itemsize + _MASK_BYTES
    if is_condensed:  # The entries above the diagonal are copied out of the strip.
        entry_bytes *= 2
    row_bytes = math.prod(problem.batch) * problem.n_columns * entry_bytes
    return max(problem.options.budget // max(row_bytes, 1), 1)


def _above_diagonal(strip: np.ndarray, rows: slice) -> np.ndarray:
    """Return the entries that a strip of a square matrix adds to the condensed matrix."""
    row_indices = np.arange(rows.start, rows.stop)
    column_indices = np.arange(strip.shape[-1])
    return strip[..., row_indices[:, None] < column_indices]


def write_in_strips(
    solve: Solve, problem: Problem, request: Request, out: StoredArray
) -> StoredArray:
    """Compute a matrix or a condensed matrix a strip of whole rows at a time, and write to ``out``.

    Half of the memory budget goes to the strip, and half to the engine that computes it.
    """
    _check_stored_out(out, request.shape(problem), problem)
    options = problem.options
    strip_call = problem.call.with_options(
        progress=False, working_memory=options.working_memory / 2
    )
    strip_problem = replace(problem, call=strip_call)
    engine = select_engine(strip_problem)
    is_condensed = isinstance(request, Condensed)
    height = _strip_height(strip_problem, is_condensed)
    n_rows = problem.n_rows if math.prod(out.shape) > 0 else 0
    n_written = 0
    with progress_bar(options.progress, problem.n_rows * problem.n_columns) as report:
        for rows in gen_slices(0, n_rows, height):
            strip = on_host(solve(strip_problem, Matrix(rows), None, engine))
            if is_condensed:
                strip = _above_diagonal(strip, rows)
                out[..., n_written : n_written + strip.shape[-1]] = strip
                n_written += strip.shape[-1]
            else:
                out[..., rows, :] = strip
            del strip  # It would otherwise stay in memory while the next one is computed.
            report(length(rows) * problem.n_columns)
    return out
