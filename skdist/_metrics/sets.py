"""Counts and sets. Each set metric is an epilogue over the same four counts.

In the definitions, a counts the features that are true in both rows, b and c those that are true
in one row alone, d those that are true in neither, and n all of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skdist._inputs.operand import Operand
from skdist._metrics.exact_values import encode_exactly
from skdist._metrics.parameters import WEIGHT, check_relative_weights, weigh
from skdist._metrics.spec import BoundMetric, Context, KernelValues, MetricSpec, Params
from skdist._metrics.steps import Binarize
from skdist._utils.chunking import sample_rows
from skdist._utils.options import check_count
from skdist._utils.reporting import warn
from skdist_kernels.expression import X_WORD, Y_WORD, Expr, X, Y, count_bits, scalar, total, where
from skdist_kernels.formula import Formula

_TOTAL_WEIGHT = scalar("total_w")
_BITS_PER_BYTE = 8

_SAMPLED_ROWS = 1024
"""The rows that are checked for a wrong bit order. All rows would take as long as a search."""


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
    """Build a set metric: on rows of 0 and 1 if it is weighted, and else on packed words."""
    if weighted:
        # Differences of weighted sums would cancel, so each count has a sum of its own.
        counts = _Counts(
            both=total((WEIGHT * X) * Y),
            only_x=total((WEIGHT * X) * (1 - Y)),
            only_y=total((WEIGHT * (1 - X)) * Y),
            neither=total((WEIGHT * (1 - X)) * (1 - Y)),
        )
    else:
        # Only one of these counts depends on both rows. The others are taken once a row.
        both = count_bits(X_WORD & Y_WORD)
        in_x = count_bits(X_WORD)
        in_y = count_bits(Y_WORD)
        neither = _TOTAL_WEIGHT - (in_x + in_y - both)
        counts = _Counts(both=both, only_x=in_x - both, only_y=in_y - both, neither=neither)
    return Formula(epilogue(counts))


def _weight_values(w: ArrayLike | None, n_features: int, sklearn: bool) -> KernelValues:
    weights = check_relative_weights(w, n_features, sklearn)
    return {"w": weights, "total_w": n_features if weights is None else weights.sum()}


def _bind_set(
    epilogue: _Epilogue, context: Context, w: ArrayLike | None, n_bits: int | None
) -> BoundMetric:
    """Bind a set metric. With ``n_bits``, the features are the bits of packed rows."""
    n_features = context.n_features
    if n_bits is not None:
        n_bits = check_count("n_bits", n_bits, lowest=0)
        n_bytes = (n_bits + _BITS_PER_BYTE - 1) // _BITS_PER_BYTE
        if n_bytes != context.n_features:
            raise ValueError(
                f"n_bits={n_bits} needs rows of {n_bytes} bytes from np.packbits, "
                f"got {context.n_features}."
            )
        n_features = n_bits
    weighted = w is not None
    values = _weight_values(w, n_features, context.sklearn)
    step = Binarize(n_bits=n_bits, to_words=not weighted)
    return BoundMetric(_formula(epilogue, weighted), values, steps=(step,))


def _spare_bit_mask(params: Params) -> int:
    """Return the mask of the low bits, in a packed row's last byte, that lie past ``n_bits``."""
    n_bits = int(params.get("n_bits") or 0)
    n_spare_bits = -n_bits % _BITS_PER_BYTE
    return (1 << n_spare_bits) - 1


def _has_no_spare_bits(params: Params) -> bool:
    return _spare_bit_mask(params) == 0


def _check_packed(operand: Operand, params: Params) -> None:
    """Check that packed rows are bytes, and warn if their spare bits suggest another bit order."""
    if params.get("n_bits") is not None and operand.dtype != np.uint8:
        raise ValueError(
            f"n_bits declares uint8 rows from np.packbits, but {operand.name} has dtype "
            f"{operand.dtype}."
        )
    spare_bits = _spare_bit_mask(params)
    if not spare_bits:
        return
    first_block = next(operand.blocks(), None)
    if first_block is None:
        return
    items, _ = first_block
    last_bytes = operand.read(items, sample_rows(operand.n_rows, _SAMPLED_ROWS))[..., -1]
    if np.bitwise_or.reduce(last_bytes, axis=None) & spare_bits:
        warn(
            f"{operand.name} has bits set past n_bits={params['n_bits']}, which are dropped. "
            "If it was packed with bitorder='little', pack it with np.packbits's default "
            "bit order, 'big'."
        )


def _share_differing(counts: _Counts) -> Expr:
    return counts.differ / _TOTAL_WEIGHT


_SHARE_OF_DIFFERING_BITS = Formula(count_bits(X_WORD ^ Y_WORD) / _TOTAL_WEIGHT)
"""Unweighted hamming on words. It takes one count of bits, where the set formula takes three."""


@cache
def _hamming_formula(weighted: bool) -> Formula:
    return Formula(total(weigh(where(X.ne(Y), 1, 0), weighted)) / _TOTAL_WEIGHT)


def _hamming(
    context: Context, *, w: ArrayLike | None = None, n_bits: int | None = None
) -> BoundMetric:
    if n_bits is not None or (context.boolean and w is None):
        metric = _bind_set(_share_differing, context, w, n_bits)
        return replace(metric, formula=_SHARE_OF_DIFFERING_BITS) if w is None else metric
    values = _weight_values(w, context.n_features, context.sklearn)
    return BoundMetric(_hamming_formula(w is not None), values)


def _ratio_or_zero(numerator: Expr, denominator: Expr) -> Expr:
    """Divide, taking 0 / 0 to be 0."""
    return numerator / where(numerator.eq(0), 1, denominator)


def _jaccard(counts: _Counts) -> Expr:
    return _ratio_or_zero(counts.differ, counts.both + counts.differ)


def _dice(counts: _Counts) -> Expr:
    return counts.differ / (2 * counts.both + counts.differ)


def _rogerstanimoto(counts: _Counts) -> Expr:
    return 2 * counts.differ / (_TOTAL_WEIGHT + counts.differ)


def _russellrao(counts: _Counts) -> Expr:
    return (counts.differ + counts.neither) / _TOTAL_WEIGHT


def _sokalsneath(counts: _Counts) -> Expr:
    return 2 * counts.differ / (counts.both + 2 * counts.differ)


def _yule(counts: _Counts) -> Expr:
    discordant = counts.only_x * counts.only_y
    return _ratio_or_zero(2 * discordant, counts.both * counts.neither + discordant)


def _set_spec(
    name: str,
    epilogue: _Epilogue,
    definition: str,
    aliases: tuple[str, ...] = (),
    nan_cause: str | None = None,
) -> MetricSpec:
    """Make the record of a set metric. All of them have the same parameters and checks."""

    def build(
        context: Context, *, w: ArrayLike | None = None, n_bits: int | None = None
    ) -> BoundMetric:
        return _bind_set(epilogue, context, w, n_bits)

    return MetricSpec(
        name,
        build,
        aliases=aliases,
        definition=definition,
        check_input=_check_packed,
        checks_dtype_only=_has_no_spare_bits,
        differentiable=False,
        nan_cause=nan_cause,
    )


_BOTH_EMPTY = "two rows are both zero"
SPECS = (
    MetricSpec(
        "hamming",
        _hamming,
        aliases=("h", "ha", "hamm", "matching"),
        definition="the share of features where x ≠ y",
        check_input=_check_packed,
        checks_dtype_only=_has_no_spare_bits,
        encode=encode_exactly,
        differentiable=False,
    ),
    _set_spec("jaccard", _jaccard, "(b + c) / (a + b + c)", aliases=("j", "ja", "jacc")),
    _set_spec("dice", _dice, "(b + c) / (2a + b + c)", nan_cause=_BOTH_EMPTY),
    _set_spec("rogerstanimoto", _rogerstanimoto, "2(b + c) / (n + b + c)"),
    _set_spec("russellrao", _russellrao, "(n − a) / n"),
    _set_spec("sokalsneath", _sokalsneath, "2(b + c) / (a + 2(b + c))", nan_cause=_BOTH_EMPTY),
    _set_spec("yule", _yule, "2bc / (ad + bc)"),
)
