"""Counts and sets. Each set metric is a finish over the same four counts."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from skdist._inputs.operand import Operand
from skdist._metrics.exact_values import encode_exactly
from skdist._metrics.parameters import WEIGHT, check_relative_weights, weigh
from skdist._metrics.spec import Context, MetricRecord, Params, Recipe
from skdist._metrics.steps import Binarize
from skdist._utils.options import check_count
from skdist_kernels.expression import X_WORD, Y_WORD, Expr, X, Y, count_bits, scalar, total, where
from skdist_kernels.formula import Formula

_SIZE = scalar("total_w")


class _Counts(NamedTuple):
    """The weight of the features that are true in both rows, in one of them, or in neither."""

    both: Expr
    only_x: Expr
    only_y: Expr
    neither: Expr

    @property
    def differ(self) -> Expr:
        return self.only_x + self.only_y


_Finish = Callable[[_Counts], Expr]


@cache
def _formula(finish: _Finish, weighted: bool) -> Formula:
    if weighted:
        # Differences of weighted sums would cancel, so each count has its own.
        pairs = ((X, Y), (X, 1 - Y), (1 - X, Y), (1 - X, 1 - Y))
        return Formula(finish(_Counts(*(total((WEIGHT * x) * y) for x, y in pairs))))
    both, in_x, in_y = count_bits(X_WORD & Y_WORD), count_bits(X_WORD), count_bits(Y_WORD)
    return Formula(finish(_Counts(both, in_x - both, in_y - both, _SIZE - (in_x + in_y - both))))


def _weight_values(w: Any, n_features: int, sklearn: bool) -> dict[str, Any]:
    w = check_relative_weights(w, n_features, sklearn)
    return {"w": w, "total_w": n_features if w is None else w.sum()}


def _set_recipe(finish: _Finish, context: Context, w: Any, n_bits: Any) -> Recipe:
    if n_bits is not None:
        n_bits = check_count("n_bits", n_bits, lowest=0)
        if (n_bits + 7) // 8 != context.n_features:
            raise ValueError(
                f"n_bits={n_bits} needs rows of {(n_bits + 7) // 8} bytes from np.packbits, "
                f"got {context.n_features}."
            )
    values = _weight_values(w, context.n_features if n_bits is None else n_bits, context.sklearn)
    return Recipe(_formula(finish, w is not None), values, (Binarize(n_bits, w is None),))


def _check_packed(operand: Operand, params: Params) -> None:
    if params.get("n_bits") is not None and operand.dtype != np.uint8:
        raise ValueError(
            f"n_bits declares uint8 rows from np.packbits, but {operand.name} has dtype "
            f"{operand.dtype}."
        )


def _share_differing(counts: _Counts) -> Expr:
    return counts.differ / _SIZE


@cache
def _hamming_formula(weighted: bool) -> Formula:
    return Formula(total(weigh(where(X.ne(Y), 1, 0), weighted)) / _SIZE)


def _hamming(context: Context, *, w: Any = None, n_bits: Any = None) -> Recipe:
    if n_bits is not None or (context.boolean and w is None):
        return _set_recipe(_share_differing, context, w, n_bits)
    values = _weight_values(w, context.n_features, context.sklearn)
    return Recipe(_hamming_formula(w is not None), values)


def _ratio_or_zero(above: Expr, below: Expr) -> Expr:
    return above / where(above.eq(0), 1, below)


def _yule(counts: _Counts) -> Expr:
    discordant = counts.only_x * counts.only_y
    return _ratio_or_zero(2 * discordant, counts.both * counts.neither + discordant)


def _record(
    name: str, definition: str, finish: _Finish, *aliases: str, nan_cause: str | None = None
) -> MetricRecord:
    def build(context: Context, *, w: Any = None, n_bits: Any = None) -> Recipe:
        return _set_recipe(finish, context, w, n_bits)

    return MetricRecord(
        name,
        build,
        aliases,
        definition,
        admit=_check_packed,
        admits_by_dtype=True,
        differentiable=False,
        nan_cause=nan_cause,
    )


_EMPTY = "two rows are both zero"
RECORDS = (
    MetricRecord(
        "hamming",
        _hamming,
        ("h", "ha", "hamm", "matching"),
        definition="the share of features where x ≠ y",
        admit=_check_packed,
        admits_by_dtype=True,
        encode=encode_exactly,
        differentiable=False,
    ),
    _record(
        "jaccard",
        "(b + c) / (a + b + c)",
        lambda n: _ratio_or_zero(n.differ, n.both + n.differ),
        "j",
        "ja",
        "jacc",
    ),
    _record(
        "dice",
        "(b + c) / (2a + b + c)",
        lambda n: n.differ / (2 * n.both + n.differ),
        nan_cause=_EMPTY,
    ),
    _record(
        "rogerstanimoto", "2(b + c) / (n + b + c)", lambda n: 2 * n.differ / (_SIZE + n.differ)
    ),
    _record("russellrao", "(n − a) / n", lambda n: (n.differ + n.neither) / _SIZE),
    _record(
        "sokalsneath",
        "2(b + c) / (a + 2(b + c))",
        lambda n: 2 * n.differ / (n.both + 2 * n.differ),
        nan_cause=_EMPTY,
    ),
    _record("yule", "2bc / (ad + bc)", _yule),
)
