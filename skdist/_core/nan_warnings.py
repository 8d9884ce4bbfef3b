"""The warning that scikit-learn's conventions give for a result that holds NaN."""

from __future__ import annotations

from typing import Any

from skdist._core.problem import Problem
from skdist._inputs.devices import device_context, on_host
from skdist._metrics.spec import MetricSpec
from skdist._utils.chunking import gen_slices
from skdist._utils.options import MIB
from skdist._utils.reporting import warn


def nan_warning(spec: MetricSpec, may_hold_nan: bool, distances: Any, first_row: int) -> str | None:
    """What to say if a result with one row for each query holds NaN. It is read only if it can."""
    if not (may_hold_nan or spec.nan_cause):
        return None
    distances = distances.reshape(len(distances), -1)
    rows: list[int] = []
    for chunk in gen_slices(0, len(distances), max(MIB // distances.shape[1], 1)):
        with device_context(distances):
            lowest = on_host(distances[chunk].min(axis=1))
        rows += ((lowest != lowest).nonzero()[0][:5] + (first_row + chunk.start)).tolist()
        if len(rows) >= 5:
            break
    if not rows:
        return None
    causes = [spec.nan_cause]
    if may_hold_nan and not spec.allows_nan:
        causes.append("the input holds NaN or infinity")
    return (
        f"The {spec.name} distances hold NaN, because {' or '.join(filter(None, causes))}. "
        f"The first rows with NaN are {rows[:5]}."
    )


def warn_of_nan(problem: Problem, distances: Any, first_row: int = 0) -> None:
    """A lazy result is left to its tasks."""
    if problem.is_dask:
        return
    message = nan_warning(problem.spec, problem.may_hold_nan, distances, first_row)
    if message is not None:
        warn(message, RuntimeWarning)
