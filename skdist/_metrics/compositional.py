"""Rows of positive parts, of which only the ratios count."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from skdist._inputs.operand import Operand
from skdist._metrics.minkowski import bind_norm
from skdist._metrics.spec import BoundMetric, Context, MetricSpec, Params
from skdist._metrics.steps import RowMap
from skdist_kernels.expression import X, apply, at_least, at_most, log, scalar, total, where


def _centred_log_ratio() -> RowMap:
    """Parts are first divided by about their geometric mean, since large logarithms lose digits."""
    share, limit = 1 / scalar("n_features"), scalar("log_limit")
    level = at_most(at_least(apply("round", total(log(X)) * share), -limit), limit)
    ratio = X / apply("exp", level)
    is_normal = (ratio >= scalar("tiny")) & (ratio < math.inf)
    logs = log(where(is_normal, ratio, X)) - where(is_normal, 0, level)
    return RowMap(logs - total(logs) * share)


_CENTRED_LOG_RATIO = _centred_log_ratio()


def _aitchison(context: Context) -> BoundMetric:
    norm, tiny = bind_norm(context, 2), float(np.finfo(context.dtype).tiny)
    own = {"n_features": context.n_features, "tiny": tiny, "log_limit": int(-math.log(tiny)) - 1}
    return replace(norm, values={**norm.values, **own}, steps=(_CENTRED_LOG_RATIO,))


def _check_positive(operand: Operand, params: Params) -> None:
    for where_in in operand.blocks():
        lowest = np.fmin.reduce(operand.read(*where_in), axis=None, initial=1)
        if lowest <= 0:
            raise ValueError(
                f"{'Negative values' if lowest < 0 else 'Zeros'} in data: metric='aitchison' needs "
                f"positive values, but {operand.name} holds {lowest}. For counts, add a "
                f"pseudocount, as in {operand.name} + 0.5."
            )


SPECS = (
    MetricSpec(
        "aitchison",
        _aitchison,
        definition="euclidean of log x − mean(log x) and log y − mean(log y)",
        check_input=_check_positive,
        non_negative_input=True,
    ),
)
