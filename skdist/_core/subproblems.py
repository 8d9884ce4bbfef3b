"""A problem for some of its rows or pairs, which gives them the values that they have in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from skdist._core.problem import Problem
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.operand import Operand
from skdist._inputs.picking import pickable_slices, picked, picked_in_place


def with_operands(problem: Problem, x: Operand, y: Operand) -> Problem:
    """It keeps the estimated parameters and the metric's centre, and has no progress bar."""
    call = replace(problem.call, params=problem.fitted_params)
    call = call.with_options(progress=False)
    references = problem.references or problem.y
    return replace(problem, call=call, x=x, y=y, fits_on=(), references=references, prepared=None)


def for_rows(problem: Problem, rows: np.ndarray) -> Iterator[tuple[slice, Problem]]:
    """Problems for these rows and all columns, each with the part of ``rows`` that it covers."""
    # Beside columns on a GPU, the rows stay there too.
    pick = picked_in_place if isinstance(problem.y, GpuOperand) else picked
    for part in pickable_slices(problem.options.budget, (problem.x, rows)):
        yield part, with_operands(problem, pick(problem.x, rows[part]), problem.y)


def for_pairs(
    problem: Problem, rows: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[slice, Problem]]:
    """Problems whose paired distances are those of these rows and columns."""
    for part in pickable_slices(problem.options.budget, (problem.x, rows), (problem.y, columns)):
        x, y = picked(problem.x, rows[part]), picked(problem.y, columns[part])
        yield part, with_operands(problem, x, y)
