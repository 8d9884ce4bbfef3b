"""The backward pass of a formula, for any device.

The gradient with respect to row i of one side is a sum over the rows j of the other::

    for each pair (i, j):
        GRAD = grad[i, j], and each leaf in `inputs` = its formula's value for the pair
        TIES = `ties`, if there is such a reduction
        each leaf in `coefficients` = its expression        # 0 if the pair needs recomputing
        for each feature: gradient[i, feature] += `term`
        if `needs_recompute`:
            for each feature: gradient[i, feature] += `exact`

``X`` is always the row of the first operand and ``Y`` that of the second, whichever the side.

The functions at the end give formulas for a loop that takes one pair at a time: the gradient for
paired rows, and the derivatives along a tangent that second derivatives are made of.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skdist_kernels.derivative import (
    X_TANGENT,
    Y_TANGENT,
    Product,
    add_all,
    finite_or_zero,
    gradient_parts,
    n_tied,
    scales_in,
    tangent,
)
from skdist_kernels.expression import (
    REDUCTIONS,
    Expr,
    X,
    Y,
    as_expr,
    digest_of,
    isnan,
    power,
    reductions,
    sqrt,
    square,
    substitute,
    total,
    walk,
    where,
)
from skdist_kernels.formula import Formula, Parameters
from skdist_kernels.lazy import bounded_cache, cached_property


def _pair_leaf(name: str) -> Expr:
    """Return a leaf with one value for each pair."""
    return Expr("pair", label=name)


GRAD = _pair_leaf("grad")
DISTANCE = _pair_leaf("distance")
TIES = _pair_leaf("ties")

_POLYNOMIAL = {"x", "y", "add", "sub", "mul", "neg", "sum"}
"""The operations of which a polynomial in the rows is made."""


@dataclass(frozen=True, eq=False)
class Backward:
    """The gradient of one formula by the rows of one side.

    Attributes
    ----------
    side : "x" or "y".
    inputs : the leaves that forward passes supply. ``DISTANCE`` is the formula's own value, which
        the caller may have kept.
    ties : for a maximum, a sum over the features that reads ``inputs``; its value is ``TIES``.
    coefficients : the leaves that ``term`` reads, from ``GRAD``, ``inputs``, ``TIES`` and scalars.
    needs_recompute : from the same leaves, whether a coefficient is out of range or inaccurate.
    term : from the coefficients, ``X``, ``Y`` and parameters. It holds no reduction.
    masked_term : the same, but 0 and not NaN where the coefficients are 0 and a row is not finite.
    exact : from ``GRAD``, ``X``, ``Y`` and parameters alone. Its reductions nest.
    squared_gap : where ``term`` is one coefficient times ``X - Y``, and ``inputs`` give the
        squared euclidean distance, that distance. It can guard an expanded (GEMM) form.
    """

    side: str
    inputs: dict[Expr, Formula]
    ties: Expr | None
    coefficients: dict[Expr, Expr]
    needs_recompute: Expr
    term: Expr
    masked_term: Expr
    exact: Expr
    squared_gap: Expr | None

    @cached_property
    def roots(self) -> list[Expr]:
        roots = [
            self.ties,
            *self.coefficients.values(),
            self.needs_recompute,
            self.masked_term,
            self.exact,
            self.squared_gap,
        ]
        return [root for root in roots if root is not None]

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.roots)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.side, [node.digest for node in (*self.inputs, *self.roots)])


def _is_size(node: Expr) -> bool:
    """Whether ``node`` is never negative."""
    if node.op in REDUCTIONS:
        return _is_size(*node.args)
    return node.op in ("abs", "sqrt", "pow")


def _undo(node: Expr, value: Expr) -> tuple[Expr, Expr] | None:
    """Invert one operation, given the ``value`` of its node, or return None if that cannot be done.

    The result is the node's one argument that depends on the rows, and that argument's value.
    """
    if node.op == "sqrt":
        return node.args[0], square(value)
    if node.op == "mul" and node.args[0] == node.args[1] and _is_size(node.args[0]):
        return node.args[0], sqrt(value)
    varying = [arg for arg in node.args if arg.sides]
    if node.op not in ("mul", "div", "pow") or len(varying) != 1:
        return None
    [inner] = varying
    [fixed] = [arg for arg in node.args if not arg.sides]
    if node.op == "mul":
        return inner, value / fixed
    if inner != node.args[0]:
        return None
    if node.op == "div":
        return inner, value * fixed
    exponent = Product.of(fixed).reciprocal()
    return inner, power(value, exponent.constant if fixed.op == "constant" else exponent.expr())


def _unclamped(value: Expr) -> tuple[Expr, list[Expr]]:
    """Return ``value`` without the choices that replace it by a fixed number, and those numbers."""
    if value.op != "where":
        return value, []
    choices = value.args[1:]
    fixed = [choice for choice in choices if not choice.sides]
    if len(fixed) != 1:
        return value, []
    [varying] = [choice for choice in choices if choice.sides]
    inner, limits = _unclamped(varying)
    return inner, fixed + limits


def _from_distance(value: Expr) -> dict[Expr, Expr]:
    """Return the nodes of an epilogue that follow from the distance, in terms of ``DISTANCE``."""
    known = {value: DISTANCE}
    # Ties are found by equality, which no rounding may disturb.
    if any(reduction.op != "sum" for reduction in reductions([value])):
        return known
    node = value
    while undone := _undo(node, known[node]):
        node, node_value = undone
        known[node] = node_value
    return known


def _is_polynomial_step(node: Expr) -> bool:
    divides_by_parameter = node.op == "div" and not node.args[1].sides
    return node.op in _POLYNOMIAL or not node.sides or divides_by_parameter


def _is_flat_at_zero(value: Expr) -> bool:
    """Say whether the plain derivative serves at zero distance, which then needs no test."""
    if all(map(_is_polynomial_step, walk([value]))):
        return True
    if value.op != "sum":
        return False
    [term] = value.args
    if term.op == "mul":
        return all(factor.op in ("vector", "abs") for factor in term.args)
    return _is_size(term)


def _safest(formula: Formula) -> Expr:
    """Return the value of the last fallback, which holds for every pair."""
    return _safest(formula.fallback) if formula.fallback else formula.value


def _slope_and_scale(formula: Formula, leaf: Expr) -> tuple[Expr, list[Expr]]:
    """Return one feature of a pair's gradient as a sum, and the scale, if any, of all its parts.

    With that taken out, a gradient past the range is infinite, and neither NaN nor 0.
    """
    value = _safest(formula)
    parts = gradient_parts(value, leaf)
    maxima = scales_in(value)

    def is_shared_scale(factor: Expr) -> bool:
        is_scale = factor.op == "where" and set(reductions([factor])) <= maxima
        return is_scale and all(factor in once.over for once, _ in parts)

    scales = []
    if len(parts) > 1:
        first_number, _ = parts[0]
        scales = [factor for factor in first_number.over if is_shared_scale(factor)][:1]
    unscaling = Product(under=tuple(scales))
    terms = [finite_or_zero((once * unscaling).expr()) * each.expr() for once, each in parts]
    return add_all(terms), scales


def _slope(formula: Formula, leaf: Expr) -> Expr:
    """Return one feature of a pair's gradient, where its distance is neither 0 nor NaN."""
    slope, scales = _slope_and_scale(formula, leaf)
    return math.prod(scales, start=slope)


def _for_any_pair(formula: Formula, derivative: Expr, weight: Expr = GRAD) -> Expr:
    """Return ``weight`` times a derivative, with its stated values at a distance of 0 or NaN."""
    value = _safest(formula)
    result = weight * where(isnan(value), value, derivative)
    return result if _is_flat_at_zero(formula.value) else where(value.eq(0), 0, result)


class _Sources(NamedTuple):
    """What a backward pass takes from forward passes.

    Attributes
    ----------
    value : the expression to differentiate.
    inputs : the formula of the forward pass that supplies each leaf.
    known : the nodes of ``value`` that follow from those leaves, in terms of them.
    conditions : what must hold of the leaves for all that to be accurate.
    """

    value: Expr
    inputs: dict[Expr, Formula]
    known: dict[Expr, Expr]
    conditions: list[Expr]


def _with_guards(sources: _Sources, guards: Sequence[Expr]) -> _Sources:
    """Add the condition that one of the guards holds."""
    # The derivative of a plain sum does not read the sum, so its range is of no account.
    if not guards or sources.value.op == "sum":
        return sources
    condition = substitute(functools.reduce(operator.or_, guards), sources.known)
    return sources._replace(conditions=[*sources.conditions, condition])


def _sources(formula: Formula) -> _Sources:
    """Take the distance alone if all else follows from it, and otherwise each reduction."""
    value, limits = _unclamped(formula.value)
    known = _from_distance(value)
    guards = [guard for guard in formula.guards if not reductions([substitute(guard, known)])]
    can_be_guarded = bool(guards) or not formula.guards
    if set(reductions([value])) <= known.keys() and can_be_guarded:
        # A distance that was clamped says nothing of what it was before.
        is_unclamped = [DISTANCE.ne(limit) for limit in limits]
        return _with_guards(_Sources(value, {DISTANCE: formula}, known, is_unclamped), guards)

    needed = reductions(formula.first_pass_roots)
    leaves = {node: _pair_leaf(f"reduction{index}") for index, node in enumerate(needed)}
    inputs = {leaf: Formula(node) for node, leaf in leaves.items()}
    return _with_guards(_Sources(formula.value, inputs, leaves, []), formula.guards[:1])


def _classify_pair(
    formula: Formula, sources: _Sources, weights: list[Expr], dtype: np.dtype
) -> tuple[Expr, Expr]:
    """Return whether a pair's coefficients are accurate, and whether it adds nothing anyway."""
    conditions = list(sources.conditions)
    is_idle = GRAD.eq(0)
    if not _is_flat_at_zero(formula.value):
        distance = substitute(sources.value, sources.known)
        conditions.append(abs(distance) > 0)
        # A sum that may have underflowed is no evidence of zero distance.
        if DISTANCE in sources.inputs or not formula.guards:
            is_idle |= distance.eq(0)
    for weight in weights:
        if weight.args:  # The product with a constant is as accurate as GRAD is.
            size = abs(GRAD * weight)
            conditions.append((size >= float(np.finfo(dtype).tiny)) & (size < math.inf))
    return functools.reduce(operator.and_, conditions, GRAD.ne(0)), is_idle


@bounded_cache
def backward(formula: Formula, side: str, dtype: np.dtype) -> Backward:
    """Derive the backward pass of ``formula``, whose own reductions must not nest."""
    leaf = X if side == "x" else Y
    sources = _sources(formula)
    known = sources.known
    ties = None
    for node in reductions([sources.value]):
        if node.op == "max":
            ties = substitute(n_tied(node), known)
            known[n_tied(node)] = TIES

    # Each part of the gradient is a weight for the pair, times a factor for the feature.
    parts = gradient_parts(sources.value, leaf)
    weights = [substitute(once.expr(), known) for once, _ in parts]
    factors = [each.expr() for _, each in parts]
    is_accurate, is_idle = _classify_pair(formula, sources, weights, dtype)
    needs_recompute = ~(is_accurate | is_idle)

    names = [_pair_leaf(f"coefficient{index}") for index in range(len(parts))]
    coefficients = {}
    terms = []
    for name, weight, factor in zip(names, weights, factors, strict=True):
        coefficients[name] = where(is_accurate, GRAD * weight, 0)
        # A factor may read an input as it is, such as the maximum that a feature attains.
        for node in reductions([factor]):
            coefficients[known[node]] = known[node]
        terms.append(name * substitute(factor, known))
    term = add_all(terms)
    masked_term = term
    if names:
        is_used = functools.reduce(operator.or_, [name.ne(0) for name in names])
        masked_term = where(is_used, term, 0)

    squared_gap = known.get(total(square(X - Y))) if factors == [X - Y] else None
    per_pair = [needs_recompute, ties, *coefficients.values(), squared_gap]
    read_nodes = set(walk(root for root in per_pair if root is not None))
    slope, scales = _slope_and_scale(formula, leaf)
    return Backward(
        side=side,
        inputs={name: source for name, source in sources.inputs.items() if name in read_nodes},
        ties=ties,
        coefficients=coefficients,
        needs_recompute=needs_recompute,
        term=term,
        masked_term=masked_term,
        exact=math.prod(scales, start=_for_any_pair(formula, slope)),
        squared_gap=squared_gap,
    )


@bounded_cache
def pair_gradient(formula: Formula, side: str, dtype: np.dtype, has_distance: bool) -> Formula:
    """Return one feature of a pair's gradient, from ``GRAD`` and perhaps ``DISTANCE``."""
    derived = backward(formula, side, dtype)
    exact = Formula(where(GRAD.eq(0), 0, derived.exact))
    if not has_distance:
        return exact
    # Each leaf of the backward pass is replaced by what it stands for.
    known = {leaf: source.value for leaf, source in derived.inputs.items() if leaf != DISTANCE}
    if derived.ties is not None:
        known[TIES] = substitute(derived.ties, known)
    known |= {leaf: substitute(node, known) for leaf, node in derived.coefficients.items()}
    is_accurate = ~substitute(derived.needs_recompute, known)
    return Formula(substitute(derived.masked_term, known), guards=(is_accurate,), fallback=exact)


@bounded_cache
def pair_hvp(formula: Formula, side: str) -> Formula:
    """Return the derivative of :func:`pair_gradient` along the tangents (an HVP)."""
    first = _slope(formula, X if side == "x" else Y)
    second = tangent(first, scales_in(_safest(formula)))
    return Formula(where(GRAD.eq(0), 0, _for_any_pair(formula, second)))


@bounded_cache
def pair_jvp(formula: Formula) -> Formula:
    """Return the derivative of a pair's distance along the tangents."""
    change = total(_slope(formula, X) * X_TANGENT + _slope(formula, Y) * Y_TANGENT)
    return Formula(_for_any_pair(formula, change, as_expr(1)))
