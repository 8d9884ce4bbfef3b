"""The warning that scikit-learn's conventions give for a result that holds NaN."""

from __future__ import annotations

from typing import Any

from skdist._core.problem import Problem
from skdist._inputs.devices import beside, on_host
from skdist._metrics.spec import MetricRecord
from skdist._utils.chunking import spans
from skdist._utils.options import MIB
from skdist._utils.reporting import warn


def nan_warning(
    record: MetricRecord, may_hold_nan: bool, distances: Any, first_row: int
) -> str | None:
    """What to say if a result with one row for each query holds NaN. It is read only if it can."""
    if not (may_hold_nan or record.nan_cause):
        return None
    distances = distances.reshape(len(distances), -1)
    rows: list[int] = []
    for span in spans(0, len(distances), max(MIB // distances.shape[1], 1)):
        with beside(distances):
            lowest = on_host(distances[span].min(axis=1))
        rows += ((lowest != lowest).nonzero()[0][:5] + (first_row + span.start)).tolist()
        if len(rows) >= 5:
            break
    if not rows:
        return None
    causes = [record.nan_cause]
    if may_hold_nan and not record.allows_nan:
        causes.append("the input holds NaN or infinity")
    return (
        f"The {record.name} distances hold NaN, because {' or '.join(filter(None, causes))}. "
        f"The first rows with NaN are {rows[:5]}."
    )


def warn_of_nan(problem: Problem, distances: Any, first_row: int = 0) -> None:
    """A lazy result is left to its tasks."""
    if problem.is_lazy:
        return
    message = nan_warning(problem.record, problem.may_hold_nan, distances, first_row)
    if message is not None:
        warn(message, RuntimeWarning)
