"""Guarded forms: faster than a metric's formula, and kept only for the pairs where they are safe.

The expanded (GEMM) form is |x|² + |y|² − 2x·y. Cityblock's is Σx + Σy − 2·Σ min(x, y), with two
operations a term in place of three. Both first subtract a centre taken from the references, so
that an offset costs no accuracy. A metric may also bring a guarded form of its own.

The guard is tested pair by pair, and the form is chosen once a call, so no bit depends on how the
work is cut.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from skdist._core.problem import Problem
from skdist._costs import costs
from skdist._metrics.minkowski import HIGH, LOW
from skdist._metrics.spec import SQUARES, BoundMetric, Euclidean, Params
from skdist._utils.chunking import sample_rows
from skdist_kernels.expression import Expr, X, Y, scalar, square, substitute, total, vector, where
from skdist_kernels.formula import Formula

# Below these sizes, the norms and the trial on a sample take longer than a guarded form saves.
MIN_ROWS = costs().forms.min_rows  # TRANSITIONAL
_MIN_TERMS = costs().forms.min_terms  # TRANSITIONAL: tests/cuda patches both.
_SAMPLE_VALUES, _MIN_SAMPLED, _MAX_SAMPLED = 2**15, 4, 32


def safe_share(euclidean: Euclidean) -> float:
    """The share of the two squared norms above which a squared distance is kept.

    The dot product's rounding error is magnified at most 3 times, or twice with no root to halve it
    again. Constant rows, whose errors all point one way, then stay within tolerance.
    """
    return 1 / 4 if euclidean.rooted else 1 / 3


def expanded_is_accurate(squares: Any, norms: Any, share: float, low: Any, high: Any) -> Any:
    """The expanded form's guard, for expressions and for arrays."""
    return (squares > norms * share + low) & (norms <= high)


_CENTRED = X - vector("centre"), Y - vector("centre")
_OWN_NORMS = [total(square(row)) for row in _CENTRED]
_NORMS = _OWN_NORMS[0] + _OWN_NORMS[1]
_SQUARES = _NORMS - 2 * total(_CENTRED[0] * _CENTRED[1])


@lru_cache(maxsize=32)
def expanded_formula(direct: Formula, euclidean: Euclidean, share: float) -> Formula:
    """It reads the vector ``centre`` beside the metric's own values."""
    value = substitute(euclidean.epilogue, {SQUARES: _SQUARES})
    guards = expanded_is_accurate(_SQUARES, _NORMS, share, LOW, HIGH)
    return Formula(value, (guards,), direct, any_order=True)


def _least_squares(norm: Expr, euclidean: Euclidean) -> Expr:
    """A row's part of the squared distance above which a pair is kept."""
    if not euclidean.angular:
        return where(norm <= HIGH / 2, norm * safe_share(euclidean) + LOW, math.nan)
    # The squares err by at most tol·norms / 3, and half of that is within 0.8·tol·√D once they
    # exceed norms² / 12. The small share keeps noise from passing between equal rows.
    return norm * (norm / 6 + 2**-10) + LOW


@lru_cache(maxsize=32)
def _guarded_by_row(direct: Formula, euclidean: Euclidean) -> Formula:
    """The expanded form for a CPU, which works out each row's part of the guard only once."""
    least_x, least_y = (_least_squares(norm, euclidean) for norm in _OWN_NORMS)
    formula = expanded_formula(direct, euclidean, safe_share(euclidean))
    return replace(formula, guards=(least_x + least_y < _SQUARES,))


CITYBLOCK = Formula(total(abs(X - Y)))
"""Cityblock is recognised by its formula, so that a user's metric that spells it out is as fast."""


def _minimum_formula() -> Formula:
    x, y = _CENTRED
    # Times a 1 that the compiler cannot see, the sum moves to the idle multiply-add units.
    minima = total(where(x < y, x, y) * scalar("one"))
    value = (total(x) + total(y)) - 2 * minima  # The sums keep any NaN that a minimum drops.
    sizes = total(abs(x)) + total(abs(y))
    # Twice the minima come to at most sizes + value, so their error is magnified under 3 times.
    guards = (value > sizes * 0.55) & (sizes < scalar("largest") * 0.25)
    return Formula(value, (guards,), CITYBLOCK, any_order=True)


_MINIMUM_FORM = _minimum_formula()


def guarded_formula(
    metric: BoundMetric, method: str, n_items: int, n: int, m: int, width: int
) -> Formula | None:
    """The guarded form, if there is one and it is worth a trial on prepared rows of that width."""
    forms = costs().forms
    if width < forms.min_features or n_items * n * m * width < min(forms.min_terms, _MIN_TERMS):
        return None
    if method == "direct" or min(n, m) < min(forms.min_rows, MIN_ROWS):
        return None
    if metric.euclidean is not None:
        return _guarded_by_row(metric.formula, metric.euclidean)
    return _MINIMUM_FORM if metric.formula == CITYBLOCK else metric.guarded


def candidate_formula(problem: Problem, metric: BoundMetric, width: int) -> Formula | None:
    sizes = math.prod(problem.batch), problem.n_rows, problem.n_columns, width
    return guarded_formula(metric, problem.options.method, *sizes)


def guard_values(metric: BoundMetric, sample: np.ndarray) -> Params:
    """What a guarded form reads, given a sample as for :func:`centre_of`."""
    largest = np.finfo(sample.dtype).max
    return {**metric.values, "centre": centre_of(sample), "one": 1, "largest": largest}


def trial_rows(n: int, m: int, n_features: int) -> tuple[slice, slice]:
    """The samples of both sides, which are smaller for wide rows, but ignore ``working_memory``."""
    count = min(max(_SAMPLE_VALUES // n_features, _MIN_SAMPLED), _MAX_SAMPLED)
    # The shift keeps the pairs (i, i) of a self-distance out of the trial.
    return sample_rows(n, count, shift=0.5), sample_rows(m, count)


def centre_of(sample: np.ndarray) -> np.ndarray:
    """A centre for each item of a host sample (..., rows, features) of prepared references."""
    first, few = sample[..., :1, :], sample[..., :_MIN_SAMPLED, :]
    with np.errstate(all="ignore"):
        # Measured from one of the rows, a constant column has exactly its own value.
        mean = np.add.reduce(np.subtract(sample, first, order="C"), axis=-2)
        mean = mean / sample.shape[-2] + first[..., 0, :]
    mean[~np.isfinite(mean)] = 0
    # An integer centre keeps integer data exact.
    return np.rint(mean, out=mean, where=(few == np.rint(few)).all(axis=(-2, -1))[..., None])
