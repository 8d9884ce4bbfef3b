"""What the estimators share: their options, a fit that is all or nothing, and searches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from skdist._backends.dispatch import select_engine
from skdist._core.problem import Problem
from skdist._core.searches import KNearest, NeighborLists
from skdist._fitted.searched import SearchedRows
from skdist._inputs.devices import on_host
from skdist._inputs.operand import Operand
from skdist._inputs.types import ArrayInput
from skdist._metrics.spec import Params
from skdist._ops.pytorch.tensors import call_on_array
from skdist._ops.search_options import ALGORITHMS
from skdist._utils.options import check_choice, check_count
from skdist._utils.reporting import warn


class DistanceEstimator(SearchedRows):
    """An estimator with a metric and the usual options."""

    p: float | None = None  # type: ignore[assignment]

    def _given_params(self, operand: Operand) -> Params:
        params = dict(super()._given_params(operand))
        if self.p is not None and "p" in (self.metric_params or ()):
            warn(
                "Parameter p is found in metric_params. The corresponding parameter from __init__ "
                "is ignored. Pass p=None to avoid this warning.",
                SyntaxWarning,
            )
        if isinstance(self.metric, str) and "p" in params and params["p"] is None:
            params["p"] = 2  # This is what None means to scikit-learn.
        return params

    def _fit_atomically(self, learn: Callable[..., None], X: ArrayInput, *others: object) -> Self:
        """Call ``learn(draft, X, *others)``, and take on the draft's state if that succeeds."""
        draft = self._draft()
        # An earlier fit may have set attributes that this one does not.
        for name in [name for name in vars(draft) if name.endswith("_")]:
            delattr(draft, name)
        call_on_array(lambda rows: learn(draft, rows, *others), X)
        self._commit(draft)
        return self


def check_tuning(algorithm: str, leaf_size: int) -> None:
    """Check the arguments with which scikit-learn chooses a structure. They have no effect."""
    check_choice("algorithm", algorithm, ALGORITHMS)
    check_count("leaf_size", leaf_size)


def nearest_on_host(problem: Problem, request: KNearest) -> NeighborLists:
    """Run a search whose request needs no check, and give no warning of NaN distances."""
    distances, indices = select_engine(problem).run(request)
    return on_host(distances), on_host(indices)
