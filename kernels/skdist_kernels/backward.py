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
from dataclasses import dataclass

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
    """A leaf with one value for each pair."""
    return Expr("pair", label=name)


GRAD, DISTANCE, TIES = map(_pair_leaf, ("grad", "distance", "ties"))
_POLYNOMIAL = {"x", "y", "add", "sub", "mul", "neg", "sum"}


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
        squared euclidean distance, that distance. It can guard a expanded (GEMM) form.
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
        ]
        return [root for root in (*roots, self.squared_gap) if root is not None]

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
    """The one argument of ``node`` that depends on the rows, and its value from the node's."""
    varying = [arg for arg in node.args if arg.sides]
    if node.op == "sqrt":
        return node.args[0], square(value)
    if node.op == "mul" and node.args[0] == node.args[1] and _is_size(node.args[0]):
        return node.args[0], sqrt(value)
    if node.op not in ("mul", "div", "pow") or len(varying) != 1:
        return None
    [inner], [fixed] = varying, [arg for arg in node.args if not arg.sides]
    if node.op == "mul":
        return inner, value / fixed
    if inner != node.args[0]:
        return None
    if node.op == "div":
        return inner, value * fixed
    exponent = Product.of(fixed).reciprocal()
    return inner, power(value, exponent.expr() if fixed.op != "constant" else exponent.constant)


def _unclamped(value: Expr) -> tuple[Expr, list[Expr]]:
    """``value`` without the choices that replace it by a fixed number, and those numbers."""
    choices = value.args[1:] if value.op == "where" else ()
    fixed = [choice for choice in choices if not choice.sides]
    if len(fixed) != 1:
        return value, []
    inner, limits = _unclamped(*(choice for choice in choices if choice.sides))
    return inner, fixed + limits


def _from_distance(value: Expr) -> dict[Expr, Expr]:
    """The nodes of an epilogue that follow from the distance."""
    node, known = value, {value: DISTANCE}
    # Ties are found by equality, which no rounding may disturb.
    if all(reduction.op == "sum" for reduction in reductions([value])):
        while step := _undo(node, known[node]):
            node, known[step[0]] = step
    return known


def _is_flat_at_zero(value: Expr) -> bool:
    """Whether the plain derivative serves at zero distance, which then needs no test."""
    is_smooth = all(
        node.op in _POLYNOMIAL or not node.sides or (node.op == "div" and not node.args[1].sides)
        for node in walk([value])
    )
    if value.op == "sum" and value.args[0].op == "mul":
        return is_smooth or all(arg.op in ("vector", "abs") for arg in value.args[0].args)
    return is_smooth or (value.op == "sum" and _is_size(value))


def _safest(formula: Formula) -> Expr:
    """The value of the last fallback, which holds for every pair."""
    return _safest(formula.fallback) if formula.fallback else formula.value


def _slope_and_scale(formula: Formula, leaf: Expr) -> tuple[Expr, list[Expr]]:
    """One feature of a pair's gradient as a sum, and the scale, if any, that all its parts share.

    With that taken out, a gradient past the range is infinite, and neither NaN nor 0.
    """
    value = _safest(formula)
    parts, maxima = gradient_parts(value, leaf), scales_in(value)
    shared = [
        node
        for node in (parts[0][0].over if len(parts) > 1 else ())
        if node.op == "where"
        and set(reductions([node])) <= maxima
        and all(node in once.over for once, _ in parts)
    ][:1]
    rest = Product(under=tuple(shared))
    terms = [finite_or_zero((once * rest).expr()) * each.expr() for once, each in parts]
    return add_all(terms), shared


def _slope(formula: Formula, leaf: Expr) -> Expr:
    """One feature of a pair's gradient, where its distance is neither 0 nor NaN."""
    slope, scales = _slope_and_scale(formula, leaf)
    return math.prod(scales, start=slope)


def _for_any_pair(formula: Formula, derivative: Expr, weight: Expr = GRAD) -> Expr:
    """``weight`` times a derivative, with its stated values at a distance of 0 or NaN."""
    value = _safest(formula)
    result = weight * where(isnan(value), value, derivative)
    return result if _is_flat_at_zero(formula.value) else where(value.eq(0), 0, result)


def _sources(formula: Formula) -> tuple[Expr, dict[Expr, Formula], dict[Expr, Expr], list[Expr]]:
    """What to differentiate, the forward passes, the nodes they give, and when all that holds."""
    value, limits = _unclamped(formula.value)
    known, conditions = _from_distance(value), [DISTANCE.ne(limit) for limit in limits]
    tests = [test for test in formula.guards if not reductions([substitute(test, known)])]
    if set(reductions([value])) <= known.keys() and (tests or not formula.guards):
        inputs = {DISTANCE: formula}
    else:
        value, tests, conditions = formula.value, list(formula.guards[:1]), []
        needed = reductions([value, *tests])
        known = {node: _pair_leaf(f"reduction{index}") for index, node in enumerate(needed)}
        inputs = {name: Formula(node) for node, name in known.items()}
    # The derivative of a plain sum does not read the sum, so its range is of no account.
    if tests and value.op != "sum":
        conditions.append(substitute(functools.reduce(operator.or_, tests), known))
    return value, inputs, known, conditions


@bounded_cache
def backward(formula: Formula, side: str, dtype: np.dtype) -> Backward:
    """Derive the backward pass of ``formula``, whose own reductions must not nest."""
    leaf, ties = X if side == "x" else Y, None
    value, inputs, known, conditions = _sources(formula)
    for node in reductions([value]):
        if node.op == "max":
            ties = substitute(n_tied(node), known)
            known[n_tied(node)] = TIES

    parts = gradient_parts(value, leaf)
    weights = [substitute(once.expr(), known) for once, _ in parts]
    distance, idle = substitute(value, known), GRAD.eq(0)
    if not _is_flat_at_zero(formula.value):
        conditions.append(abs(distance) > 0)
        # A sum that may have underflowed is no evidence of zero distance.
        if DISTANCE in inputs or not formula.guards:
            idle |= distance.eq(0)
    for size in (abs(GRAD * weight) for weight in weights if weight.args):
        conditions.append((size >= float(np.finfo(dtype).tiny)) & (size < math.inf))
    sound = functools.reduce(operator.and_, conditions, GRAD.ne(0))

    coefficients, terms, are_used = {}, [], []
    for index, (weight, (_, each)) in enumerate(zip(weights, parts, strict=True)):
        name = _pair_leaf(f"coefficient{index}")
        coefficients[name] = where(sound, GRAD * weight, 0)
        coefficients |= {known[node]: known[node] for node in reductions([each.expr()])}
        terms.append(name * substitute(each.expr(), known))
        are_used.append(name.ne(0))

    is_gap = [each.expr() for _, each in parts] == [X - Y]
    squared_gap = known.get(total(square(X - Y))) if is_gap else None
    needs_recompute, term = ~(sound | idle), add_all(terms)
    used = set(walk(filter(None, [needs_recompute, ties, *coefficients.values(), squared_gap])))
    inputs = {name: source for name, source in inputs.items() if name in used}
    masked = where(functools.reduce(operator.or_, are_used), term, 0) if terms else term
    slope, scales = _slope_and_scale(formula, leaf)
    exact = math.prod(scales, start=_for_any_pair(formula, slope))
    return Backward(
        side, inputs, ties, coefficients, needs_recompute, term, masked, exact, squared_gap
    )


@bounded_cache
def pair_gradient(formula: Formula, side: str, dtype: np.dtype, has_distance: bool) -> Formula:
    """One feature of what a pair adds to the gradient, from ``GRAD`` and perhaps ``DISTANCE``."""
    derived = backward(formula, side, dtype)
    exact = Formula(where(GRAD.eq(0), 0, derived.exact))
    if not has_distance:
        return exact
    known = {leaf: source.value for leaf, source in derived.inputs.items() if leaf != DISTANCE}
    if derived.ties is not None:
        known[TIES] = substitute(derived.ties, known)
    known |= {leaf: substitute(node, known) for leaf, node in derived.coefficients.items()}
    is_sound = ~substitute(derived.needs_recompute, known)
    return Formula(substitute(derived.masked_term, known), (is_sound,), exact)


@bounded_cache
def pair_hvp(formula: Formula, side: str) -> Formula:
    """The derivative of :func:`pair_gradient` along the tangents: a Hessian-vector product."""
    second = tangent(_slope(formula, X if side == "x" else Y), scales_in(_safest(formula)))
    return Formula(where(GRAD.eq(0), 0, _for_any_pair(formula, second)))


@bounded_cache
def pair_jvp(formula: Formula) -> Formula:
    """The derivative of a pair's distance along the tangents."""
    change = total(_slope(formula, X) * X_TANGENT + _slope(formula, Y) * Y_TANGENT)
    return Formula(_for_any_pair(formula, change, as_expr(1)))
