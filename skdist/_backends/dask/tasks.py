"""The functions that run on Dask's workers.

Positional arguments are the results of other tasks, and keyword arguments are constants. Where
``y`` is None, the rows of ``x`` meet themselves.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from skdist._core.problem import Call, Problem
from skdist._core.requests import Engine, Reduction, Request, Result, refuse_sparse_graph
from skdist._core.results import map_arrays, nan_warning
from skdist._core.validation import make_problem
from skdist._inputs.convert import as_operand
from skdist._inputs.devices import on_host
from skdist._inputs.operand import Operand
from skdist._metrics import PRECOMPUTED, find_spec
from skdist._metrics.fitting import ParameterFitter
from skdist._metrics.spec import Params

if TYPE_CHECKING:
    from skdist._inputs.types import Shaped

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Job:
    """What every task of a call knows.

    Attributes
    ----------
    select_engine : callable
        It chooses the engine for a pair of blocks, on the machine that holds them.
    call : Call
        The call, with the parameters that were estimated from all the rows.
    may_hold_nan, references
        As in ``Problem``.
    """

    select_engine: Callable[[Problem], Engine]
    call: Call
    may_hold_nan: bool
    references: Operand | None = None

    def run(self, request: Request, x: Shaped, y: Shaped | None) -> Result:
        """Validate two blocks as the call would have validated the whole, and compute on them."""
        if find_spec(self.call.metric) is PRECOMPUTED:
            # The second input of a precomputed matrix only says how many columns that has.
            problem = make_problem(self.call, x, np.empty((x.shape[1], 1)))
        elif y is None:
            problem = make_problem(self.call, x)
        else:
            problem = make_problem(self.call, x, y)
        # Only now is it known whether the blocks are sparse.
        if request.refuses_sparse_graph:
            refuse_sparse_graph(problem)
        problem.references = self.references
        return map_arrays(on_host, self.select_engine(problem).run(request))

    def with_params(self, params: Params) -> Job:
        return replace(self, call=replace(self.call, params=params).with_own_params())


def constant(*, value: T) -> T:
    return value


def summarise(block: Shaped, *, fitter: ParameterFitter, name: str) -> object:
    """Return what the fitter needs to know of a block of rows."""
    return fitter.summary_of(as_operand(block, name, batched=False))


def merge_summaries(*summaries: object, fitter: ParameterFitter) -> object:
    return fitter.merge_all(summaries)


def with_estimate(summary: object, *, job: Job, fitter: ParameterFitter, columns: Operand) -> Job:
    """Return the job with its missing parameters. ``columns`` is an operand without rows."""
    return job.with_params(fitter.complete(job.call.params, columns, summary))


def with_sample(job: Job, sample: Shaped) -> Job:
    """Return the job with a sample of all the references."""
    _, name = job.call.names
    return replace(job, references=as_operand(sample, name, batched=False))


def _warn_of_nan(job: Job, request: Request, result: Result, first_row: int) -> None:
    """Give scikit-learn's warning if the final result for some rows holds NaN."""
    distances = request.distances_in(result) if job.call.sklearn else None
    if distances is None:
        return
    spec = request.with_nan_cause(find_spec(job.call.metric))
    message = nan_warning(spec, job.may_hold_nan, distances, first_row)
    if message:
        # On a worker, distributed's function also shows the warning to the client.
        sys.modules.get("distributed", warnings).warn(message, RuntimeWarning)


def compute(
    job: Job, x: Shaped, y: Shaped | None = None, *, request: Request, first_row: int
) -> np.ndarray:
    """Return a block of distances, whose rows start at ``first_row`` of the whole result."""
    result = job.run(request, x, y)
    _warn_of_nan(job, request, result, first_row)
    return result


def mirror(block: np.ndarray) -> np.ndarray:
    return block.swapaxes(-1, -2).copy()


def reduce(
    job: Job, x: Shaped, y: Shaped | None = None, *, request: Reduction, columns: slice
) -> Result:
    """Return the partial result of a reduction for one block."""
    return request.on_columns(partial(job.run, x=x, y=y), columns, is_diagonal=y is None)


def finish(job: Job, merged: Result, *, request: Reduction, first_row: int) -> Result:
    """Return the result of a reduction for a strip of rows, from its merged partial results."""
    result = request.finish(merged)
    _warn_of_nan(job, request, result, first_row)
    return result


def count(job: Job, x: Shaped, y: Shaped | None = None, *, request: Request) -> np.ndarray:
    """Return the histogram of one block."""
    return job.run(request, x, y)


def add(*parts: np.ndarray) -> np.ndarray:
    return np.sum(parts, axis=0)
