"""Folds: reductions along a row of the matrix, written as expressions that any device renders.

A fold keeps a *state* of a few numbers for each row. Each pair has a state of its own, and any two
states merge into one. ``FOLD_RULES`` has one record for each reduction, and no engine knows any of
them by name.

=========  ==============================================================
rule       state
=========  ==============================================================
sum, mean  the sum, and its rounding error
max, min   the largest term, and its column. A minimum negates its terms.
logsumexp  the largest term, and the sum of exp(term - the largest)
=========  ==============================================================

A *run* of consecutive pairs is folded in the working precision. The runs are then merged in
float64, in the order of their columns, so a sum is accurate however long the row is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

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
    substitute,
    walk,
    where,
    with_rough_ends,
)
from skdist_kernels.formula import Parameters
from skdist_kernels.lazy import bounded_cache, cached_property
from skdist_kernels.on_numpy import evaluate_on_numpy

State = tuple[Expr, ...]
"""An expression for each number of a state."""

MAX_STATE_SIZE = 8
"""The most numbers in a state. A GPU thread keeps several states in its registers."""

TERM = Expr("pair", label="term")
"""What a pair contributes: its transformed distance, plus any offset."""
COLUMN = Expr("pair", label="column")
"""The index of a pair's column."""
ROW_OFFSET = Expr("pair", label="row offset")
"""The number that comes with a pair's row."""
COLUMN_OFFSET = Expr("pair", label="column offset")
"""The number that comes with a pair's column."""
RESULT = ROW_OFFSET
"""The result for a pair's row. The backward pass hands it to the kernels as the row's offset."""

OLD: State = tuple(Expr("state", label=f"old {slot}") for slot in range(MAX_STATE_SIZE))
"""The numbers of the state that is finalized, or that another state is merged into."""
NEW: State = tuple(Expr("state", label=f"new {slot}") for slot in range(MAX_STATE_SIZE))
"""The numbers of the state that is merged into ``OLD``."""


@dataclass(frozen=True)
class FoldRule:
    """One way to reduce a row of the matrix, such as its sum or its minimum.

    Attributes
    ----------
    name : str
        The value of ``reduce`` that selects the rule.
    empty : tuple of float
        The state of no pairs. Its length is the size of the state.
    of_pair : State
        The state of one pair, from ``TERM`` and ``COLUMN``.
    merge : State
        The state of the pairs of both ``OLD`` and ``NEW``, whichever has the lower columns.
    finalize : Expr
        The result, from the state ``OLD`` of a whole row.
    pair_gradient : Expr or None
        The derivative of the result by ``TERM``, which may also read ``RESULT``. It is None for
        a result that has no gradient.
    sign : {1, -1}
        The factor by which each term is multiplied before ``of_pair`` reads it.
    takes_weights : bool
        Whether each column may have weights. They multiply the first number of a pair's state.
    takes_offsets : bool
        Whether each column may have an offset, which is added to its terms.
    is_mean : bool
        Whether the result is divided by the sum of the weights, or by the number of terms.
    column_slot : int or None
        The place in the state of a number that is a ``COLUMN``. Only that column has a gradient.
    returns_column : bool
        Whether the result is the index of a column, and so an integer.
    merge_in_run : State or None
        A cheaper ``merge`` that is accurate enough within a run.
    merge_later : State or None
        A cheaper ``merge_in_run`` for a ``NEW`` whose columns all come after those of ``OLD``.
    """

    name: str
    empty: tuple[float, ...]
    of_pair: State
    merge: State
    finalize: Expr
    pair_gradient: Expr | None
    sign: int = 1
    takes_weights: bool = False
    takes_offsets: bool = False
    is_mean: bool = False
    column_slot: int | None = None
    returns_column: bool = False
    merge_in_run: State | None = None
    merge_later: State | None = None

    @property
    def state_size(self) -> int:
        """How many numbers a state has."""
        return len(self.empty)

    @property
    def selects_column(self) -> bool:
        """Whether the result comes from one column of its row."""
        return self.column_slot is not None

    @property
    def keeps_least_term(self) -> bool:
        """Whether the state of a row is that of its first pair with the least term."""
        return (self.sign, self.of_pair, self.merge) == (MIN.sign, MIN.of_pair, MIN.merge)

    @property
    def needs_a_pair(self) -> bool:
        """Whether a row without any pair has no result."""
        return self.is_mean or self.selects_column

    @property
    def gradient_reads_result(self) -> bool:
        """Whether the backward pass needs the result, to the bit as the direct form gives it."""
        return self.pair_gradient is not None and RESULT in walk([self.pair_gradient])

    def new_states(self, *shape: int) -> np.ndarray:
        """Return empty states on the host, with the numbers of each along an added last axis."""
        return np.full((*shape, self.state_size), self.empty, np.float64)

    def states_of_pairs(self, terms: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the float64 state of each of some pairs on the host, as ``new_states`` has it."""
        leaves = {TERM: self.sign * terms.astype(np.float64), COLUMN: columns.astype(np.float64)}
        return np.stack(np.broadcast_arrays(*evaluate_on_numpy(self.of_pair, leaves)), axis=-1)

    def merge_states(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Merge two arrays of states on the host."""
        leaves = _slots_of(OLD, old) | _slots_of(NEW, new)
        return np.stack(evaluate_on_numpy(self.merge, leaves), axis=-1)

    def finalize_states(self, states: np.ndarray) -> np.ndarray:
        """Return the float64 result of each state, on its device. A mean has yet to be divided."""
        [results] = evaluate_on_numpy([self.finalize], _slots_of(OLD, states))
        return results


def _slots_of(leaves: State, states: np.ndarray) -> dict[Expr, np.ndarray]:
    return {leaves[slot]: states[..., slot] for slot in range(states.shape[-1])}


def _sum_rule() -> FoldRule:
    """Return the rule of a compensated sum."""
    old_total, old_error = OLD[:2]
    new_total, new_error = NEW[:2]
    # Knuth's two-sum gives the exact rounding error of one addition.
    total = old_total + new_total
    added = total - old_total
    rounding_error = (old_total - (total - added)) + (new_total - added)
    return FoldRule(
        name="sum",
        empty=(0.0, 0.0),
        of_pair=(TERM, as_expr(0)),
        merge=(total, (old_error + new_error) + rounding_error),
        # A run is too short for its rounding error to matter.
        merge_in_run=(total, old_error),
        # The error of an infinite sum is NaN.
        finalize=where(abs(old_error) < math.inf, old_total + old_error, old_total),
        pair_gradient=as_expr(1),
        takes_weights=True,
    )


def _max_rule() -> FoldRule:
    """Return the rule of a maximum. NaN beats any number, and a tie goes to the lower column."""
    old_term, old_column = OLD[:2]
    new_term, new_column = NEW[:2]

    def take_new_if(condition: Expr) -> State:
        return where(condition, new_term, old_term), where(condition, new_column, old_column)

    is_larger = new_term > old_term
    wins_tie = new_term.eq(old_term) & (new_column < old_column)
    return FoldRule(
        name="max",
        empty=(-math.inf, math.inf),
        of_pair=(TERM, COLUMN),
        merge=take_new_if(is_larger | wins_tie | isnan(new_term)),
        merge_later=take_new_if(is_larger | isnan(new_term)),
        finalize=old_term,
        pair_gradient=as_expr(1),
        takes_offsets=True,
        column_slot=1,
    )


_LOWEST_EXPONENT = -60
"""exp(-60) is too small to change a sum of 1 or more, and is not yet a slow subnormal float32."""


def _logsumexp_rule() -> FoldRule:
    """Return the rule of log(sum(exp(terms))), in which no exponential exceeds 1."""
    old_largest, old_sum = OLD[:2]
    new_largest, new_sum = NEW[:2]
    # Only the side with the smaller terms is scaled, so a merge takes one exponential.
    gap = at_least(-abs(old_largest - new_largest), _LOWEST_EXPONENT)
    # The gap between two equal infinities would be NaN.
    scale = apply("exp", where(old_largest.eq(new_largest), 0, gap))
    is_larger = new_largest > old_largest
    smaller_sum = where(is_larger, old_sum, new_sum)
    larger_sum = where(is_larger, new_sum, old_sum)
    # Rounding may leave a large term far above the result. A share below the normal numbers is 0.
    softmax = with_rough_ends(apply("exp", at_most(TERM - RESULT, 0)))
    return FoldRule(
        name="logsumexp",
        empty=(-math.inf, 0.0),
        of_pair=(TERM, as_expr(1)),
        merge=(where(is_larger, new_largest, old_largest), smaller_sum * scale + larger_sum),
        finalize=old_largest + apply("log", old_sum),
        pair_gradient=finite_or_zero(softmax),
        takes_offsets=True,
    )


SUM = _sum_rule()
MEAN = replace(SUM, name="mean", is_mean=True)
MAX = _max_rule()
MIN = replace(MAX, name="min", sign=-1, finalize=-MAX.finalize)
LOGSUMEXP = _logsumexp_rule()

FOLD_RULES = {rule.name: rule for rule in (SUM, MEAN, MIN, MAX, LOGSUMEXP)}
"""Every reduction of ``pairwise_reduce``, by its name."""


@dataclass(frozen=True)
class Fold:
    """A rule applied to a term, which is all that a fold's kernels are compiled from.

    Attributes
    ----------
    rule : FoldRule
        How the terms of a row are combined.
    term : Expr
        What a pair contributes. It reads ``DISTANCE``, scalars and the two offsets.
    is_weighted : bool
        Whether the columns have weights. Each set of weights gives a row one *output*, which has
        a state of its own.
    """

    rule: FoldRule
    term: Expr
    is_weighted: bool = False

    def __reduce__(self) -> tuple[Callable[..., Fold], tuple[FoldRule, Expr, bool]]:
        # Dask names its tasks by their pickles, which must not depend on what has been cached.
        return cached_fold, (self.rule, self.term, self.is_weighted)

    @cached_property
    def of_pair(self) -> State:
        """The state of one pair, before any weight."""
        signed_term = self.term if self.rule.sign > 0 else -self.term
        return tuple(substitute(number, {TERM: signed_term}) for number in self.rule.of_pair)

    @property
    def merge_in_run(self) -> State:
        """The rule's cheapest merge of two states within a run."""
        return self.rule.merge_in_run or self.rule.merge

    @property
    def merge_later(self) -> State:
        """The rule's cheapest merge of a later column into the state of a run."""
        return self.rule.merge_later or self.merge_in_run

    @cached_property
    def digest(self) -> str:
        """The fold's part of the cache key of a forward kernel. A mean shares the sum's."""
        rule = self.rule
        expressions = (*self.of_pair, *rule.merge, *self.merge_in_run, *self.merge_later)
        digests = [expression.digest for expression in expressions]
        return digest_of(digests, rule.empty, rule.column_slot, self.is_weighted)

    @cached_property
    def parameters(self) -> Parameters:
        """The scalars that the term reads."""
        return Parameters([self.term])

    @cached_property
    def term_gradient(self) -> Expr:
        """The derivative of a row's result by the term of one pair."""
        if self.rule.pair_gradient is None:
            raise ValueError(f"reduce={self.rule.name!r} has no gradient.")
        return substitute(self.rule.pair_gradient, {TERM: self.term})

    @cached_property
    def pair_gradient(self) -> Expr:
        """The gradient by a pair's distance, from ``GRAD``. It is 0 where the slope is infinite."""
        rate = finite_or_zero(slope(self.term, DISTANCE).expr())
        if self.term_gradient != as_expr(1):
            rate = rate * self.term_gradient
        rate = where(isnan(self.term), self.term, rate)
        return where(GRAD.eq(0), 0, GRAD * rate)


@bounded_cache
def cached_fold(rule: FoldRule, term: Expr, is_weighted: bool) -> Fold:
    """Return a fold whose expressions an earlier call may already have derived."""
    return Fold(rule, term, is_weighted)


ArrayT = TypeVar("ArrayT")


class FoldArrays(NamedTuple, Generic[ArrayT]):
    """What a fold's kernels read for one block, besides its distances.

    An array that the fold does not read is empty. An axis of items may have length 1.

    Attributes
    ----------
    param_buffer : array of shape (scalars,)
    weights : array of shape (items, outputs, columns)
    row_offsets : array of shape (items, rows)
    column_offsets : array of shape (items, columns)
    """

    param_buffer: ArrayT
    weights: ArrayT
    row_offsets: ArrayT
    column_offsets: ArrayT
