"""Folds: reductions along a row of the matrix, as expressions that any device renders.

A fold keeps a *state* of two numbers, and takes in the state of some more pairs by ``merged``:

=========  ==================  ==============================================
kind       first               second
=========  ==================  ==============================================
sum        the sum             its rounding error
max        the largest term    the column of that term
logsumexp  the largest term    the sum of exp(term - the largest)
=========  ==================  ==============================================

A run of pairs is folded in the working precision. Runs are then merged in float64, in the order
of their columns, so a sum is accurate however long the row is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from skdist_kernels.backward import DISTANCE, GRAD
from skdist_kernels.derivative import finite_or_zero, slope
from skdist_kernels.expression import (
    Expr,
    apply,
    as_expr,
    at_least,
    at_most,
    digest_of,
    isnan,
    where,
)
from skdist_kernels.formula import Parameters
from skdist_kernels.lazy import cached_property

Kind = Literal["sum", "max", "logsumexp"]
State = tuple[Expr, Expr]

OF_ROW, OF_COLUMN, COLUMN = (Expr("pair", label=name) for name in ("of row", "of column", "column"))
"""The numbers that come with a pair's row and with its column, and the index of that column."""
OLD: State = Expr("state", label="first"), Expr("state", label="second")
NEW: State = Expr("state", label="new first"), Expr("state", label="new second")

_LOWEST_GAP = -60  # Its exponential adds nothing to a sum, and is not a slow subnormal number.


def _added(a: Expr, b: Expr, new_a: Expr, new_b: Expr) -> State:
    """Knuth's two-sum."""
    total = a + new_a
    taken = total - a
    return total, (b + new_b) + ((a - (total - taken)) + (new_a - taken))


def _chosen(new_wins: Expr) -> State:
    return where(new_wins, NEW[0], OLD[0]), where(new_wins, NEW[1], OLD[1])


def _larger(a: Expr, b: Expr, new_a: Expr, new_b: Expr) -> State:
    return _chosen((new_a > a) | (new_a.eq(a) & (new_b < b)) | isnan(new_a))


def _log_added(a: Expr, b: Expr, new_a: Expr, new_b: Expr) -> State:
    """Only the smaller side is scaled, so a pair takes one exponential."""
    scale = apply("exp", where(a.eq(new_a), 0, at_least(-abs(a - new_a), _LOWEST_GAP)))
    wins = new_a > a
    return where(wins, new_a, a), where(wins, b, new_b) * scale + where(wins, new_b, b)


_MERGED = {"sum": _added, "max": _larger, "logsumexp": _log_added}
_EMPTY = {"sum": (0.0, 0.0), "max": (-math.inf, math.inf), "logsumexp": (-math.inf, 0.0)}
_SECOND = {"sum": as_expr(0), "max": COLUMN, "logsumexp": as_expr(1)}


@dataclass(frozen=True)
class Fold:
    """``term`` reads ``DISTANCE``, ``OF_ROW``, ``OF_COLUMN`` and scalars.

    A sum that ``is_weighted`` has a state for each *output*, which has weights of its own.
    """

    kind: Kind
    term: Expr
    is_weighted: bool = False

    @property
    def digest(self) -> str:
        return digest_of(self.kind, self.term.digest, self.is_weighted)

    @property
    def empty(self) -> tuple[float, float]:
        """The state of no pairs."""
        return _EMPTY[self.kind]

    @property
    def of_pair(self) -> State:
        """The state of one pair, before any weight."""
        return self.term, _SECOND[self.kind]

    @property
    def holds_column(self) -> bool:
        """Whether the second number counts columns, from the start of a block within a run."""
        return self.kind == "max"

    @cached_property
    def merged(self) -> State:
        """``OLD`` and ``NEW`` as one state."""
        return _MERGED[self.kind](*OLD, *NEW)

    @cached_property
    def merged_in_run(self) -> State:
        """The same within a run, which is too short for its rounding error to matter."""
        return (OLD[0] + NEW[0], OLD[1]) if self.kind == "sum" else self.merged

    @cached_property
    def stepped(self) -> State:
        """The same where ``NEW`` is from a later column, and so loses any tie."""
        if self.kind != "max":
            return self.merged_in_run
        return _chosen((NEW[0] > OLD[0]) | isnan(NEW[0]))

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters([self.term])

    @cached_property
    def share(self) -> Expr:
        """The derivative of a logsumexp, which is given as ``OF_ROW``, by one of its terms."""
        # Rounding may leave a large term far above the result.
        return finite_or_zero(apply("exp", at_most(self.term - OF_ROW, 0)))

    @cached_property
    def pair_gradient(self) -> Expr:
        """The gradient by a distance, from ``GRAD``. It is 0 where the slope is infinite."""
        rate = finite_or_zero(slope(self.term, DISTANCE).expr())
        rate = rate * self.share if self.kind == "logsumexp" else rate
        return where(GRAD.eq(0), 0, GRAD * where(isnan(self.term), self.term, rate))

    def new_states(self, *shape: int) -> np.ndarray:
        return np.full((*shape, 2), self.empty)

    def results(self, states: np.ndarray) -> np.ndarray:
        first, second = states[..., 0], states[..., 1]
        with np.errstate(all="ignore"):
            if self.kind == "sum":
                return np.where(np.isfinite(second), first + second, first)
            return first + np.log(second) if self.kind == "logsumexp" else first
