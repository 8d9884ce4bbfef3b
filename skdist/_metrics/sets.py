"""Counts and sets. Each set metric is an epilogue over the same four counts."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from skdist._inputs.operand import Operand
from skdist._metrics.exact_values import encode_exactly
from skdist._metrics.parameters import WEIGHT, check_relative_weights, weigh
from skdist._metrics.spec import BoundMetric, Context, MetricSpec, Params
from skdist._metrics.steps import Binarize
from skdist._utils.chunking import sample_rows
from skdist._utils.options import check_count
from skdist._utils.reporting import warn
from skdist_kernels.expression import X_WORD, Y_WORD, Expr, X, Y, count_bits, scalar, total, where
from skdist_kernels.formula import Formula

_SIZE = scalar("total_w")
_SAMPLED_ROWS = 1024


class _Counts(NamedTuple):
    """The weight of the features that are true in both rows, in one of them, or in neither."""

    both: Expr
    only_x: Expr
    only_y: Expr
    neither: Expr

    @property
    def differ(self) -> Expr:
        return self.only_x + self.only_y


_Epilogue = Callable[[_Counts], Expr]


@cache
def _formula(epilogue: _Epilogue, weighted: bool) -> Formula:
    if weighted:
        # Differences of weighted sums would cancel, so each count has its own.
        pairs = ((X, Y), (X, 1 - Y), (1 - X, Y), (1 - X, 1 - Y))
        return Formula(epilogue(_Counts(*(total((WEIGHT * x) * y) for x, y in pairs))))
    both, in_x, in_y = count_bits(X_WORD & Y_WORD), count_bits(X_WORD), count_bits(Y_WORD)
    return Formula(epilogue(_Counts(both, in_x - both, in_y - both, _SIZE - (in_x + in_y - both))))


def _weight_values(w: Any, n_features: int, sklearn: bool) -> dict[str, Any]:
    w = check_relative_weights(w, n_features, sklearn)
    return {"w": w, "total_w": n_features if w is None else w.sum()}


def _bind_set(epilogue: _Epilogue, context: Context, w: Any, n_bits: Any) -> BoundMetric:
    if n_bits is not None:
        n_bits = check_count("n_bits", n_bits, lowest=0)
        if (n_bits + 7) // 8 != context.n_features:
            raise ValueError(
                f"n_bits={n_bits} needs rows of {(n_bits + 7) // 8} bytes from np.packbits, "
                f"got {context.n_features}."
            )
    values = _weight_values(w, context.n_features if n_bits is None else n_bits, context.sklearn)
    return BoundMetric(_formula(epilogue, w is not None), values, (Binarize(n_bits, w is None),))


def _spare_bits(params: Params) -> int:
    """The bits of a packed row's last byte that lie past ``n_bits``."""
    return (1 << -int(params.get("n_bits") or 0) % 8) - 1


def _has_no_spare_bits(params: Params) -> bool:
    return not _spare_bits(params)


def _check_packed(operand: Operand, params: Params) -> None:
    if params.get("n_bits") is not None and operand.dtype != np.uint8:
        raise ValueError(
            f"n_bits declares uint8 rows from np.packbits, but {operand.name} has dtype "
            f"{operand.dtype}."
        )
    spare = _spare_bits(params)
    # A sample shows a wrong bit order, and all the rows would take as long as a search of them.
    for items, _ in itertools.islice(operand.blocks(), 1 if spare else 0):
        sample = operand.read(items, sample_rows(operand.n_rows, _SAMPLED_ROWS))
        if np.bitwise_or.reduce(sample[..., -1], axis=None) & spare:
            warn(
                f"{operand.name} has bits set past n_bits={params['n_bits']}, which are dropped. "
                "If it was packed with bitorder='little', pack it with np.packbits's default "
                "bit order, 'big'."
            )


def _share_differing(counts: _Counts) -> Expr:
    return counts.differ / _SIZE


@cache
def _hamming_formula(weighted: bool) -> Formula:
    return Formula(total(weigh(where(X.ne(Y), 1, 0), weighted)) / _SIZE)


def _hamming(context: Context, *, w: Any = None, n_bits: Any = None) -> BoundMetric:
    if n_bits is not None or (context.boolean and w is None):
        return _bind_set(_share_differing, context, w, n_bits)
    values = _weight_values(w, context.n_features, context.sklearn)
    return BoundMetric(_hamming_formula(w is not None), values)


def _ratio_or_zero(above: Expr, below: Expr) -> Expr:
    return above / where(above.eq(0), 1, below)


def _yule(counts: _Counts) -> Expr:
    discordant = counts.only_x * counts.only_y
    return _ratio_or_zero(2 * discordant, counts.both * counts.neither + discordant)


def _spec(
    name: str, definition: str, epilogue: _Epilogue, *aliases: str, nan_cause: str | None = None
) -> MetricSpec:
    def build(context: Context, *, w: Any = None, n_bits: Any = None) -> BoundMetric:
        return _bind_set(epilogue, context, w, n_bits)

    return MetricSpec(
        name,
        build,
        aliases,
        definition,
        check_input=_check_packed,
        checks_dtype_only=_has_no_spare_bits,
        differentiable=False,
        nan_cause=nan_cause,
    )


_EMPTY = "two rows are both zero"
SPECS = (
    MetricSpec(
        "hamming",
        _hamming,
        ("h", "ha", "hamm", "matching"),
        definition="the share of features where x ≠ y",
        check_input=_check_packed,
        checks_dtype_only=_has_no_spare_bits,
        encode=encode_exactly,
        differentiable=False,
    ),
    _spec(
        "jaccard",
        "(b + c) / (a + b + c)",
        lambda n: _ratio_or_zero(n.differ, n.both + n.differ),
        "j",
        "ja",
        "jacc",
    ),
    _spec(
        "dice",
        "(b + c) / (2a + b + c)",
        lambda n: n.differ / (2 * n.both + n.differ),
        nan_cause=_EMPTY,
    ),
    _spec("rogerstanimoto", "2(b + c) / (n + b + c)", lambda n: 2 * n.differ / (_SIZE + n.differ)),
    _spec("russellrao", "(n − a) / n", lambda n: (n.differ + n.neither) / _SIZE),
    _spec(
        "sokalsneath",
        "2(b + c) / (a + 2(b + c))",
        lambda n: 2 * n.differ / (n.both + 2 * n.differ),
        nan_cause=_EMPTY,
    ),
    _spec("yule", "2bc / (ad + bc)", _yule),
)
