"""Write a result into an array that takes values only by the slice, such as an h5py dataset."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from skdist._backends.dispatch import select_engine
from skdist._core.problem import Problem
from skdist._core.requests import Condensed, Engine, Matrix, Request
from skdist._inputs.devices import on_host
from skdist._utils.chunking import gen_slices, length
from skdist._utils.reporting import progress_bar

Solve = Callable[[Problem, Request, Any, Engine], Any]


def _check(out: Any, shape: tuple[int, ...], problem: Problem) -> None:
    if not hasattr(type(out), "__setitem__"):
        raise ValueError(f"out is a read-only {type(out).__name__}; it must be writeable.")
    if tuple(out.shape) != shape:
        raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}.")
    # Two handles on one dataset compare equal.
    inputs = (each.data for each in (problem.x, problem.y) if type(each.data) is type(out))
    if any(data is out or (data == out) is True for data in inputs):
        raise ValueError("out shares memory with an input, which it would overwrite.")


def write_in_strips(solve: Solve, problem: Problem, request: Request, out: Any) -> Any:
    """Give half the budget to a strip of whole rows, and half to the engine that computes it."""
    _check(out, request.shape(problem), problem)
    options, n, m = problem.options, problem.n_rows, problem.n_columns
    call = problem.call.with_options(progress=False, working_memory=options.working_memory / 2)
    quiet = replace(problem, call=call)
    engine, is_condensed = select_engine(quiet), isinstance(request, Condensed)
    row_bytes = math.prod(problem.batch) * m * (problem.dtype.itemsize + 1) * (1 + is_condensed)
    height, done = max(quiet.options.budget // max(row_bytes, 1), 1), 0
    with progress_bar(options.progress, n * m) as report:
        for rows in gen_slices(0, n if math.prod(out.shape) else 0, height):
            strip = on_host(solve(quiet, Matrix(rows), None, engine))
            if is_condensed:
                strip = strip[..., np.arange(rows.start, rows.stop)[:, None] < np.arange(m)]
                out[..., done : done + strip.shape[-1]] = strip
                done += strip.shape[-1]
            else:
                out[..., rows, :] = strip
            del strip  # It would otherwise stay in memory while the next one is computed.
            report(length(rows) * m)
    return out
