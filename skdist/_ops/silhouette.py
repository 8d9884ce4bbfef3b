"""The silhouette on plain arrays: its labels, its sample of rows, and scikit-learn's checks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from skdist._core.problem import Call, Problem
from skdist._core.requests import Result
from skdist._core.silhouette import Silhouette, check_not_a_graph
from skdist._core.validation import make_problem
from skdist._inputs.arrays import as_array
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import as_cupy, device_context, few_on_host, gpu_index
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.picking import read_at
from skdist._inputs.tables import is_missing
from skdist._metrics import PRECOMPUTED
from skdist._ops.operation import solve
from skdist._utils.options import check_count

if TYPE_CHECKING:
    from skdist._inputs.types import ArrayInput

_DIAGONAL_TOLERANCE = 100
"""How far from 0 the diagonal of a precomputed matrix may be, in eps, as in scikit-learn."""


def samples(call: Call, X: ArrayInput, labels: ArrayInput) -> Result:
    """Return the silhouette of each row, as the same kind of array as ``X``."""
    problem = _checked_problem(call, X)
    return _silhouettes(problem, _check_labels(labels, problem.n_rows))


def score(
    call: Call,
    sample_size: int | None,
    random_state: int | np.random.RandomState | None,
    X: ArrayInput,
    labels: ArrayInput,
) -> float | np.ndarray:
    """Return the mean silhouette of all rows or of a sample, for each labeling."""
    problem = _checked_problem(call, X)
    labelings = _check_labels(labels, problem.n_rows)
    if sample_size is not None:
        sample = _draw_sample(problem.n_rows, sample_size, random_state)
        problem = make_problem(call, _input_for_sample(problem, sample))
        labelings = labelings[..., sample]

    silhouettes = _silhouettes(problem, labelings)
    if problem.is_dask:
        silhouettes = silhouettes.compute()
    with device_context(silhouettes):
        means = few_on_host(silhouettes.mean(axis=-1, dtype=np.float64))
    return means if means.ndim else float(means)


def _checked_problem(call: Call, X: ArrayInput) -> Problem:
    problem = make_problem(call, X)
    # This comes before any sample is drawn, as a sample of a graph may have no edge to show it.
    check_not_a_graph(problem)
    return problem


def _check_labels(labels: ArrayInput, n_rows: int) -> np.ndarray:
    """Return the labels on the host, with shape (n_rows,) or (n_labelings, n_rows)."""
    refuse_dask("The silhouette", "", labels=labels)
    array = as_array(labels, "labels") if gpu_index(labels) is None else as_cupy(labels).get()
    if array.shape == (n_rows, 1):
        array = array[:, 0]
    if array.ndim not in (1, 2) or array.shape[-1] != n_rows or not array.size:
        raise ValueError(
            f"labels must have shape ({n_rows},) or (n_labelings, {n_rows}), with a label for each "
            f"row of X, got shape {array.shape}."
        )
    can_hold_nan = array.dtype.kind in "fO"
    if np.ma.is_masked(array) or (can_hold_nan and any(map(is_missing, array.flat))):
        raise ValueError("labels holds NaN or a missing value. Leave those rows out.")
    return np.asarray(array)


def _check_diagonal(problem: Problem) -> None:
    """Raise scikit-learn's error if a precomputed matrix in memory has a diagonal other than 0."""
    if problem.spec is not PRECOMPUTED or problem.is_dask:
        return
    matrix = problem.x
    limit = _DIAGONAL_TOLERANCE * np.finfo(matrix.dtype).eps if matrix.dtype.kind == "f" else 0
    indices = np.arange(problem.n_rows)
    if (abs(read_at(matrix, indices, indices)) > limit).any():
        raise ValueError(
            "The precomputed distance matrix contains non-zero elements on the diagonal. "
            "Use np.fill_diagonal(X, 0)."
        )


def _silhouettes(problem: Problem, labelings: np.ndarray) -> Result:
    """Return the silhouettes, in the shape of ``labelings``."""
    _check_diagonal(problem)
    by_row = solve(problem, Silhouette.of(np.atleast_2d(labelings), problem.dtype))
    return by_row.transpose() if labelings.ndim == 2 else by_row[:, 0]


def _draw_sample(
    n_rows: int, sample_size: int, random_state: int | np.random.RandomState | None
) -> np.ndarray:
    """Return the rows that scikit-learn would draw, sorted so that a file is read in order."""
    from sklearn.utils import check_random_state

    size = check_count("sample_size", sample_size)
    return np.sort(check_random_state(random_state).permutation(n_rows)[:size])


def _input_for_sample(problem: Problem, sample: np.ndarray) -> ArrayInput:
    """Return the input that a user would pass for these rows alone.

    Unlike ``picked``, which copies rows to the host, this leaves them on their GPU or in Dask.
    """
    operand = problem.x
    if isinstance(operand, GpuOperand):
        with operand.gpu.selected():
            sample = operand.gpu.upload(sample)
    with device_context(sample):
        rows = operand.data_of(sample)
        return rows[:, sample] if problem.spec is PRECOMPUTED else rows
