"""What runs on the workers."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skdist._core.nan_warnings import nan_warning
from skdist._core.problem import Engine, Problem
from skdist._core.validation import pose_scipy, pose_sklearn
from skdist._inputs.convert import as_operand
from skdist._inputs.devices import on_host
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._metrics.fitting import ParameterFitter
from skdist._metrics.spec import Params
from skdist._utils.chunking import length
from skdist._utils.options import Options

Candidates = tuple[np.ndarray, np.ndarray]
"""Distances and global indices, each row in order."""
Hits = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Distances and global indices, row after row and each row in order, and each row's count."""


@dataclass(frozen=True, eq=False)
class Job:
    """A call without its operands, in a form that pickles.

    Attributes
    ----------
    select_engine : chooses the back end for a pair of blocks, on the machine that holds them.
    references : the sample of all the references, for a metric that looks at one.
    """

    select_engine: Callable[[Problem], Engine]
    metric: Any
    params: Params
    options: Options
    names: tuple[str, str]
    sklearn: bool
    ensure_all_finite: Any
    may_hold_nan: bool
    references: Operand | None = None

    def engine(self, x: Any, y: Any) -> Engine:
        """Check two blocks as the call would have checked the whole, and bind a back end."""
        if find_spec(self.metric) is PRECOMPUTED:
            y = np.empty((x.shape[1], 1))  # It only counts the columns.
        given = self.metric, self.params, self.options
        if self.sklearn:
            problem = pose_sklearn(x, y, *given, None, self.ensure_all_finite, self.names)
        else:
            problem = pose_scipy(dict(zip(self.names, (x, y))), *given)
        if self.references is not None:
            problem = replace(problem, references=self.references)
        return self.select_engine(problem)

    def warn_of_nan(self, distances: np.ndarray, first_row: int) -> None:
        if not self.sklearn:
            return
        message = nan_warning(find_spec(self.metric), self.may_hold_nan, distances, first_row)
        if message is not None:
            # On a worker, distributed's function also shows the warning to the client.
            sys.modules.get("distributed", warnings).warn(message, RuntimeWarning)


def constant(*, value: Any) -> Any:
    return value


def summarise(block: Any, *, fitter: ParameterFitter, name: str) -> Any:
    return fitter.summary_of(as_operand(block, name, batched=False))


def merge_summaries(*summaries: Any, fitter: ParameterFitter) -> Any:
    return fitter.merge_all(summaries)


def with_estimate(summary: Any, *, job: Job, fitter: ParameterFitter, columns: Operand) -> Job:
    return replace(job, params=fitter.complete(job.params, columns, summary))


def with_sample(job: Job, sample: Any) -> Job:
    return replace(job, references=as_operand(sample, job.names[1], batched=False))


def matrix(job: Job, x: Any, y: Any, *, rows: slice, zero_diagonal: bool) -> np.ndarray:
    block = on_host(job.engine(x, y).matrix(None, slice(0, length(rows))))
    if zero_diagonal:
        np.fill_diagonal(block, 0)
    job.warn_of_nan(block, rows.start)
    return block


def mirror(block: np.ndarray) -> np.ndarray:
    return block.swapaxes(-1, -2).copy()


def paired(job: Job, x: Any, y: Any, *, first_row: int) -> np.ndarray:
    distances = on_host(job.engine(x, y).paired())
    job.warn_of_nan(distances, first_row)
    return distances


def nearest(job: Job, x: Any, y: Any, *, columns: slice, skip_self: bool, k: int) -> Candidates:
    engine, k = job.engine(x, y), min(k, length(columns) - skip_self)
    if k == 0:  # One row, which leaves itself out.
        return np.empty((1, 0), job.options.dtype), np.empty((1, 0), np.int64)
    distances, indices = map(on_host, engine.nearest(k, skip_self))
    return distances, indices + columns.start


def merge_nearest(*parts: Candidates, k: int) -> Candidates:
    """The parts come in the order of their indices, so a stable sort keeps the tie rule."""
    distances, indices = (np.concatenate(arrays, axis=1) for arrays in zip(*parts))
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)


def finish_nearest(job: Job, found: Candidates, *, first_row: int) -> Candidates:
    """Only now is it known whether a NaN is among the nearest."""
    job.warn_of_nan(found[0], first_row)
    return found


def within(job: Job, x: Any, y: Any, *, columns: slice, skip_self: bool, radius: Any) -> Hits:
    values, indices, starts = job.engine(x, y).within(radius, skip_self)
    return values, indices.astype(np.int64) + columns.start, np.diff(starts).astype(np.int64)


def merge_within(*parts: Hits) -> Hits:
    values, indices, counts = zip(*parts)
    rows = np.concatenate([np.repeat(np.arange(len(each)), each) for each in counts])
    distances = np.concatenate(values)
    order = np.lexsort((distances, rows))  # Stable, as the tie rule needs.
    return distances[order], np.concatenate(indices)[order], np.sum(counts, axis=0)
