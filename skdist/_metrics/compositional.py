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
    """Build the step that gives log x − mean(log x).

    Large logarithms would lose their last digits in that difference. So the parts are first
    divided by exp(level), where the level is the mean logarithm rounded to a whole number.
    """
    per_feature = 1 / scalar("n_features")
    limit = scalar("log_limit")
    rounded_mean = apply("round", total(log(X)) * per_feature)
    level = at_most(at_least(rounded_mean, -limit), limit)
    ratio = X / apply("exp", level)
    # Where the ratio leaves the normal range, the level is subtracted after the logarithm.
    is_normal = (ratio >= scalar("tiny")) & (ratio < math.inf)
    logs = log(where(is_normal, ratio, X)) - where(is_normal, 0, level)
    return RowMap(logs - total(logs) * per_feature)


_CENTRED_LOG_RATIO = _centred_log_ratio()


def _aitchison(context: Context) -> BoundMetric:
    norm = bind_norm(context, 2)
    tiny = float(np.finfo(context.dtype).tiny)
    values = dict(norm.values)
    values["n_features"] = context.n_features
    values["tiny"] = tiny
    values["log_limit"] = int(-math.log(tiny)) - 1  # exp(±log_limit) is a normal number.
    return replace(norm, values=values, steps=(_CENTRED_LOG_RATIO,))


def _check_positive(operand: Operand, params: Params) -> None:
    for items, rows in operand.blocks():
        lowest = np.fmin.reduce(operand.read(items, rows), axis=None, initial=1)
        if lowest <= 0:
            found = "Negative values" if lowest < 0 else "Zeros"
            raise ValueError(
                f"{found} in data: metric='aitchison' needs positive values, but {operand.name} "
                f"holds {lowest}. For counts, add a pseudocount, as in {operand.name} + 0.5."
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
