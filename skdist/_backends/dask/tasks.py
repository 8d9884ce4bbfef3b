"""What runs on the workers."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from skdist._core.problem import Call, Problem
from skdist._core.requests import Engine, Reduction, Request
from skdist._core.results import map_arrays, nan_warning
from skdist._core.validation import make_problem
from skdist._inputs.convert import as_operand
from skdist._inputs.devices import on_host
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._metrics.fitting import ParameterFitter
from skdist._metrics.spec import Params


@dataclass(frozen=True, eq=False)
class Job:
    """What every task of a call knows.

    Attributes
    ----------
    select_engine : chooses the engine for a pair of blocks, on the machine that holds them.
    may_hold_nan, references : as in ``Problem``.
    """

    select_engine: Callable[[Problem], Engine]
    call: Call
    may_hold_nan: bool
    references: Operand | None = None

    def run(self, request: Request, x: Any, y: Any) -> Any:
        """Validate two blocks as the call would have validated the whole, and compute."""
        if find_spec(self.call.metric) is PRECOMPUTED:
            y = np.empty((x.shape[1], 1))  # It only counts the columns.
        problem = make_problem(self.call, *([x] if y is None else [x, y]))
        problem.references = self.references
        return map_arrays(on_host, self.select_engine(problem).run(request))

    def with_params(self, params: Params) -> Job:
        return replace(self, call=replace(self.call, params=params).with_own_params())


def constant(*, value: Any) -> Any:
    return value


def summarise(block: Any, *, fitter: ParameterFitter, name: str) -> Any:
    return fitter.summary_of(as_operand(block, name, batched=False))


def merge_summaries(*summaries: Any, fitter: ParameterFitter) -> Any:
    return fitter.merge_all(summaries)


def with_estimate(summary: Any, *, job: Job, fitter: ParameterFitter, columns: Operand) -> Job:
    return job.with_params(fitter.complete(job.call.params, columns, summary))


def with_sample(job: Job, sample: Any) -> Job:
    return replace(job, references=as_operand(sample, job.call.names[1], batched=False))


def checked(job: Job, result: Any, *, request: Request, first_row: int) -> Any:
    """Give scikit-learn's warning if the final result for some rows holds NaN."""
    distances = request.distances_in(result) if job.call.sklearn else None
    if distances is not None:
        spec = request.with_nan_cause(find_spec(job.call.metric))
        if message := nan_warning(spec, job.may_hold_nan, distances, first_row):
            # On a worker, distributed's function also shows the warning to the client.
            sys.modules.get("distributed", warnings).warn(message, RuntimeWarning)
    return result


def compute(job: Job, x: Any, y: Any = None, *, request: Request, first_row: int) -> Any:
    """A block of the result. Without ``y``, the rows of ``x`` meet themselves."""
    return checked(job, job.run(request, x, y), request=request, first_row=first_row)


def mirror(block: np.ndarray) -> np.ndarray:
    return block.swapaxes(-1, -2).copy()


def reduce(job: Job, x: Any, y: Any = None, *, request: Reduction, columns: slice) -> Any:
    """A partial result. Without ``y``, the rows of ``x`` meet themselves."""
    return request.on_columns(partial(job.run, x=x, y=y), columns, is_diagonal=y is None)


def finish(job: Job, merged: Any, *, request: Reduction, first_row: int) -> Any:
    return checked(job, request.finish(merged), request=request, first_row=first_row)


def count(job: Job, x: Any, y: Any = None, *, request: Request) -> np.ndarray:
    return job.run(request, x, y)


def add(*parts: np.ndarray) -> np.ndarray:
    return np.sum(parts, axis=0)
