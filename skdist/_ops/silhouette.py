"""The silhouette on plain arrays: its labels, its sample of rows, and scikit-learn's checks."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist._core.problem import Call, Problem
from skdist._core.silhouette import Silhouette
from skdist._core.validation import make_problem
from skdist._inputs.arrays import as_array
from skdist._inputs.dask_array import refuse_dask
from skdist._inputs.devices import as_cupy, device_context, gpu_index, on_host
from skdist._inputs.gpu_array import GpuOperand
from skdist._inputs.picking import read_at
from skdist._inputs.tables import is_missing
from skdist._metrics import PRECOMPUTED
from skdist._ops.operation import solve
from skdist._utils.options import check_count


def _check_labels(labels: Any, n: int) -> np.ndarray:
    refuse_dask("The silhouette", "", labels=labels)
    array = as_array(labels, "labels") if gpu_index(labels) is None else as_cupy(labels).get()
    array = array[:, 0] if array.shape == (n, 1) else array
    if array.ndim not in (1, 2) or array.shape[-1] != n or not array.size:
        raise ValueError(
            f"labels must have shape ({n},) or (n_labelings, {n}), with a label for each row of X, "
            f"got shape {array.shape}."
        )
    if np.ma.is_masked(array) or (array.dtype.kind in "fO" and any(map(is_missing, array.flat))):
        raise ValueError("labels holds NaN or a missing value. Leave those rows out.")
    return np.asarray(array)


def _check_diagonal(problem: Problem) -> None:
    if problem.spec is PRECOMPUTED and not problem.is_dask:
        x, own = problem.x, np.arange(problem.n_rows)
        limit = 100 * np.finfo(x.dtype).eps if x.dtype.kind == "f" else 0
        if (abs(read_at(x, own, own)) > limit).any():
            raise ValueError(
                "The precomputed distance matrix contains non-zero elements on the diagonal. "
                "Use np.fill_diagonal(X, 0)."
            )


def _solve(problem: Problem, labels: np.ndarray) -> Any:
    _check_diagonal(problem)
    found = solve(problem, Silhouette.of(np.atleast_2d(labels), problem.dtype))
    return found.transpose() if labels.ndim == 2 else found[:, 0]


def _rows_at(problem: Problem, picked: Any) -> Any:
    if isinstance(problem.x, GpuOperand):
        with problem.x.gpu.selected():
            picked = problem.x.gpu.upload(picked)
    with device_context(picked):
        rows = problem.x.data_of(picked)
        return rows[:, picked] if problem.spec is PRECOMPUTED else rows


def samples(call: Call, X: Any, labels: Any) -> Any:
    problem = make_problem(call, X)
    return _solve(problem, _check_labels(labels, problem.n_rows))


def score(call: Call, sample_size: Any, random_state: Any, X: Any, labels: Any) -> Any:
    problem = make_problem(call, X)
    labels = _check_labels(labels, problem.n_rows)
    if sample_size is not None:
        from sklearn.utils import check_random_state

        size = check_count("sample_size", sample_size)
        # Files are read in order.
        picked = np.sort(check_random_state(random_state).permutation(problem.n_rows)[:size])
        problem, labels = make_problem(call, _rows_at(problem, picked)), labels[..., picked]
    found = _solve(problem, labels)
    means = np.mean(found.compute() if problem.is_dask else on_host(found), -1, np.float64)
    return means if means.ndim else float(means)
