"""Derivatives of expressions, as expressions.

A slope is kept as a :class:`Product` until it is needed. Then a scale that multiplies and divides
cancels before it can leave the range, and what is the same for all features can be split off.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from skdist_kernels.expression import (
    REDUCTIONS,
    Expr,
    X,
    Y,
    apply,
    as_expr,
    isnan,
    largest,
    log,
    power,
    reductions,
    sqrt,
    substitute,
    total,
    walk,
    where,
)
from skdist_kernels.lazy import bounded_cache

_AGREEMENT = 1e-3
"""Slopes from the left and the right that differ by less than this part differ by rounding."""
X_TANGENT = Expr("x", label="tangent")
Y_TANGENT = Expr("y", label="tangent")
"""One feature of the direction in which each row moves."""


@dataclass(frozen=True)
class Product:
    """An expression as a fraction whose factors can still cancel.

    Attributes
    ----------
    constant : the factor that is a plain number.
    over, under : the factors of the numerator and of the denominator.
    provided : conditions. The product is 0 unless all of them hold.
    """

    constant: float = 1.0
    over: tuple[Expr, ...] = ()
    under: tuple[Expr, ...] = ()
    provided: tuple[Expr, ...] = ()

    @classmethod
    def of(cls, node: Expr) -> Product:
        """Take an expression apart into its factors."""
        if isinstance(node.label, float):
            return cls(node.label)
        # A scaled feature stays whole, as its two factors may be far out of range.
        if node.op == "mul" and node.args[0].per_feature == node.args[1].per_feature:
            return cls.of(node.args[0]) * cls.of(node.args[1])
        if node.op == "div" and not node.per_feature:
            return cls.of(node.args[0]) / node.args[1]
        return cls(over=(node,))

    def __mul__(self, other: Product | Expr | float) -> Product:
        other = other if isinstance(other, Product) else Product.of(as_expr(other))
        if not (self.constant and other.constant):
            return ZERO
        over = Counter(self.over + other.over)
        under = Counter(self.under + other.under)
        # A factor over its own root is written as two roots, of which one then cancels.
        for node in [node for node in over if sqrt(node) in under]:
            over[node] -= 1
            over[sqrt(node)] += 2
        return Product(
            constant=self.constant * other.constant,
            over=_in_order((over - under).elements()),
            under=_in_order((under - over).elements()),
            provided=_in_order({*self.provided, *other.provided}),
        )

    def __truediv__(self, node: Expr) -> Product:
        if isinstance(node.label, float) and node.label:
            return self * (1 / node.label)
        return self * Product(under=(node,))

    def __neg__(self) -> Product:
        return self * -1

    def __add__(self, other: Product) -> Product:
        if not (self.constant and other.constant):
            return self if self.constant else other
        if replace(self, constant=other.constant) == other:
            return replace(self, constant=1.0) * (self.constant + other.constant)
        common, a, b = _common_factor(self, other)
        return common * Product(over=(a + b,))

    def __sub__(self, other: Product) -> Product:
        return self + -other

    def reciprocal(self) -> Product:
        return Product(1 / self.constant, self.under, self.over, self.provided)

    def given(self, condition: Expr) -> Product:
        return self * Product(provided=(condition,))

    def split(self, accept: Callable[[Expr], bool]) -> tuple[Product, Product]:
        """Return the accepted factors and conditions, and the others with the constant."""
        parts = self.over, self.under, self.provided
        taken = (tuple(node for node in part if accept(node)) for part in parts)
        left = (tuple(node for node in part if not accept(node)) for part in parts)
        return Product(1.0, *taken), Product(self.constant, *left)

    def expr(self) -> Expr:
        """Multiply the product out."""
        factors = list(self.over)
        if self.constant != 1 or not factors:
            factors.insert(0, as_expr(self.constant))
        value = functools.reduce(operator.mul, factors)
        value = functools.reduce(operator.truediv, self.under, value)
        if self.provided:
            return where(functools.reduce(operator.and_, self.provided), value, 0)
        return value


ZERO = Product(0.0)
ONE = Product(1.0)


def _in_order(nodes: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(sorted(nodes, key=lambda node: node.digest))


def _common_factor(a: Product, b: Product) -> tuple[Product, Expr, Expr]:
    """Return the factors that ``a`` and ``b`` share, and what is left of each."""
    over = _in_order((Counter(a.over) & Counter(b.over)).elements())
    under = _in_order((Counter(a.under) & Counter(b.under)).elements())
    common = Product(1.0, over, under)
    return common, (a * common.reciprocal()).expr(), (b * common.reciprocal()).expr()


def _choice(condition: Expr, if_true: Product, if_false: Product) -> Product:
    """Return the ``where`` of two products, with their common factors outside it."""
    if if_true == if_false:
        return if_true
    if not (if_true.constant and if_false.constant):
        return if_true.given(condition) + if_false.given(~condition)
    common, a, b = _common_factor(if_true, if_false)
    return common * where(condition, a, b)


def sign(node: Expr) -> Expr:
    return where(abs(node) > 0, apply("copysign", 1, node), node)


def is_finite(node: Expr) -> Expr:
    return abs(node) < math.inf


def _power_rule(node: Expr, da: Product, db: Product) -> Product:
    base, exponent = node.args
    if node.per_feature:
        lower = exponent.label - 1 if isinstance(exponent.label, float) else exponent - 1
        through_base = da * exponent * power(base, lower)
    else:
        # The value of an epilogue is often known already.
        through_base = da * exponent * node / base
    return through_base + (db * node * log(base)).given(base.ne(0))


def _fmod_rule(node: Expr, da: Product, db: Product) -> Product:
    a, b = node.args
    return da - db * apply("round", (a - node) / b)


_RULES: dict[str, Callable[..., Product]] = {
    "add": lambda node, da, db: da + db,
    "sub": lambda node, da, db: da - db,
    "neg": lambda node, da: -da,
    "mul": lambda node, da, db: da * node.args[1] + db * node.args[0],
    "div": lambda node, da, db: (da - db * Product(over=(node,))) / node.args[1],
    "sqrt": lambda node, da: da * 0.5 / node,
    "copysign": lambda node, da, db: da * sign(node.args[0]) * sign(node),
    "round": lambda node, da: ZERO,
    "floor": lambda node, da: ZERO,
    "fmod": _fmod_rule,
    "log": lambda node, da: da / node.args[0],
    "log1p": lambda node, da: da / (1 + node.args[0]),
    "exp": lambda node, da: da * node,
    "expm1": lambda node, da: da * apply("exp", *node.args),
    "atan": lambda node, da: da / (1 + node.args[0] * node.args[0]),
    "sin": lambda node, da: da * apply("cos", *node.args),
    "cos": lambda node, da: -da * apply("sin", *node.args),
    "pow": _power_rule,
}
"""For each smooth operation, the slope of a node, given the slopes da and db of its arguments."""


class _Slopes:
    """The slopes of nodes with respect to ``variable``, with every other reduction held still.

    With a ``direction`` of 1 or -1, ties break as they would just to the right or to the left.
    ``kinks`` collects the absolute values and the comparisons at which a slope may jump.
    """

    def __init__(self, variable: Expr, direction: int = 0) -> None:
        self.direction = direction
        self._known = {variable: ONE}
        self.kinks: list[Expr] = []

    def of(self, node: Expr) -> Product:
        if node not in self._known:
            self._known[node] = self._derive(node)
        return self._known[node]

    def _derive(self, node: Expr) -> Product:
        """Apply the chain rule to one node."""
        if node.op in REDUCTIONS or node.kind != "float":
            return ZERO
        slopes = [self.of(arg) for arg in node.args]
        if not any(slope.constant for slope in slopes):
            return ZERO
        if node.op == "abs":
            self.kinks.append(node)
            [a] = node.args
            [da] = slopes
            if self.direction:
                return _choice(self._holds(a < 0), -da, da)
            return da * sign(a)
        if node.op in ("minimum", "maximum"):
            a, b = node.args
            return _choice(self._holds(a < b if node.op == "minimum" else b < a), *slopes)
        if node.op == "where":
            return _choice(self._holds(node.args[0]), *slopes[1:])
        return _RULES[node.op](node, *slopes)

    def _holds(self, condition: Expr) -> Expr:
        """Return a condition as it is a little way off in ``direction``, and note its kinks."""
        if condition.op in ("and", "or", "not"):
            return apply(condition.op, *map(self._holds, condition.args))
        if condition.op not in ("lt", "le"):
            return condition
        a, b = condition.args
        gaining = self.of(a) - self.of(b)
        if not gaining.constant:
            return condition
        self.kinks.append(condition)
        if not self.direction:
            return condition
        return (a < b) | (a.eq(b) & apply(condition.op, (gaining * self.direction).expr(), 0))


def slope(root: Expr, variable: Expr) -> Product:
    """Return the derivative of ``root`` by a leaf or a reduction. It is 0 at a kink or a jump."""
    plain = _Slopes(variable)
    result = plain.of(root)
    if not result.constant:
        return ZERO
    # A slope that has the sign of an absolute value's argument as a factor is 0 at that kink.
    if not all(kink.op == "abs" and sign(*kink.args) in result.over for kink in plain.kinks):
        from_right = _Slopes(variable, direction=1).of(root)
        from_left = _Slopes(variable, direction=-1).of(root)
        common, right, left = _common_factor(from_right, from_left)
        agree = ~(abs(right - left) > _AGREEMENT * abs(right))
        result = (common * Product(over=(right,))).given(agree)
    # Rounding to the nearest periodic image jumps halfway between two images.
    for node in walk([root], lambda node: node.op in REDUCTIONS):
        if node.op == "round" and len(node.sides) == 2 and plain.of(*node.args).constant:
            result = result.given(abs(node.args[0] - node).ne(0.5))
    return result


def term_slope(reduction: Expr, variable: Expr) -> Product:
    """Return what one feature adds to the derivative of ``reduction``, or 0 if that is infinite.

    NaN in a row is passed on.
    """
    [term] = reduction.args
    result = slope(term, variable)
    if not result.constant:
        return ZERO
    bare = {X, Y} - set(result.under)
    risky, rest = result.split(lambda node: node.per_feature and node not in bare)
    # A weight, the sign of a gap and a bare gap are finite wherever a distance is. They are the
    # slopes that are used most, so they go untested.
    unweighted = tuple(node for node in risky.over if node.op != "vector")
    is_plain = unweighted in ((), (sign(X - Y),)) or risky.over == (X - Y,)
    if risky.under or not is_plain:
        value = replace(risky, provided=()).expr()
        zero_or_nan = add_all([leaf * 0 for leaf in (X, Y) if leaf.sides <= value.sides])
        risky = replace(risky, over=(where(is_finite(value), value, zero_or_nan),), under=())
    result = risky * rest
    if reduction.op == "max":
        return result.given(term.eq(reduction)) / n_tied(reduction)
    return result


def n_tied(maximum: Expr) -> Expr:
    """Count the features that attain a maximum. They share its slope equally."""
    return total(where(maximum.args[0].eq(maximum), 1, 0))


def scales_in(root: Expr) -> set[Expr]:
    """Return the maxima inside other reductions. Each is a scale, which cancels out of ``root``."""
    nested = (node for node in walk([root]) if node.op in REDUCTIONS)
    return {inner for outer in nested for inner in reductions(outer.args) if inner.op == "max"}


def gradient_parts(root: Expr, leaf: Expr) -> list[tuple[Product, Product]]:
    """Return the gradient as a sum of products. Each has one number, and one for each feature.

    This is reverse-mode differentiation over the reductions, from the outermost inwards. The
    *adjoint* of a reduction is the derivative of ``root`` by its value.
    """
    nested = [node for node in walk([root]) if node.op in REDUCTIONS]
    scales = scales_in(root)
    adjoints: dict[Expr, Product] = {}
    for node in reversed(nested):
        if node in scales or not leaf.sides <= node.sides:
            continue
        adjoint = slope(root, node)
        for outer, weight in adjoints.items():
            each, once = term_slope(outer, node).split(lambda factor: factor.per_feature)
            adjoint += weight * once * total(each.expr())
        adjoints[node] = adjoint
    parts = []
    for node, adjoint in adjoints.items():
        each, once = (adjoint * term_slope(node, leaf)).split(lambda factor: factor.per_feature)
        if once.constant:
            parts.append((once, each))
    return parts


def add_all(terms: list[Expr]) -> Expr:
    return functools.reduce(operator.add, terms) if terms else as_expr(0)


def finite_or_zero(node: Expr) -> Expr:
    return where(is_finite(node), node, 0)


class _Tangents(_Slopes):
    """Forward-mode derivatives along the tangents of both rows, through the reductions too."""

    def __init__(self, scales: set[Expr]) -> None:
        super().__init__(X)
        self._known = {X: Product.of(X_TANGENT), Y: Product.of(Y_TANGENT)}
        self._known |= dict.fromkeys(scales, ZERO)

    def _derive(self, node: Expr) -> Product:
        if node.op == "where" and node == sign(node.args[2]):
            return ZERO
        if node.op not in REDUCTIONS:
            return super()._derive(node)
        # The gradient's own rule for a term keeps the two in step at a kink or an infinite slope.
        moving = [each for each in (X, Y, *reductions(node.args)) if self.of(each).constant]
        change = sum((term_slope(node, each) * self.of(each) for each in moving), ZERO)
        each, once = change.split(lambda factor: factor.per_feature)
        return once * total(finite_or_zero(each.expr()))


def tangent(root: Expr, scales: set[Expr]) -> Expr:
    """Return the derivative of ``root`` along the two tangents, or 0 where it is infinite.

    The ``scales`` are held still. A tangent that is not finite gives NaN, so an overflow shows.
    """
    change = _Tangents(scales).of(root).expr()
    moved = [leaf * 0 for leaf in (X_TANGENT, Y_TANGENT) if leaf in set(walk([change]))]
    return finite_or_zero(change) + total(add_all(moved)) if moved else change


def _is_zero_row(row: Expr) -> Expr:
    return largest(abs(row)).eq(0)


def _pulled_back(prepared: Expr) -> Expr:
    """Return the gradient by ``X`` of the sum of ``prepared`` times ``Y``."""
    parts = gradient_parts(total(prepared * Y), X)
    # With the row's size taken out of the sum, a gradient past the range is infinite and not NaN.
    return sum((once * each for once, each in parts), ZERO).expr()


def _with_reciprocals(root: Expr, prepared: Expr) -> Expr:
    """Let each feature multiply by a reciprocal where ``root`` has it divide, which is slow.

    Only the reciprocals that ``prepared`` itself takes are used, as another could overflow.
    """
    taken = set(walk([prepared]))

    def is_replaceable(node: Expr) -> bool:
        if node.op != "div" or not node.per_feature:
            return False
        divisor = node.args[1]
        return not divisor.per_feature and 1 / divisor in taken

    while (quotient := next(filter(is_replaceable, walk([root])), None)) is not None:
        dividend, divisor = quotient.args
        root = substitute(root, {quotient: dividend * (1 / divisor)})
    return root


@bounded_cache
def row_vjp(prepared: Expr) -> Expr:
    """Return the VJP of a row map, with ``X`` as its input and ``Y`` as the gradient.

    A row that the loss does not read gets 0, even if the map gives NaN for it.
    """
    return where(_is_zero_row(Y), 0, _with_reciprocals(_pulled_back(prepared), prepared))


@bounded_cache
def row_jvp(prepared: Expr) -> Expr:
    """Return the JVP of a row map, along ``X_TANGENT``."""
    return tangent(prepared, scales_in(total(prepared)))


@bounded_cache
def row_vjp_tangent(prepared: Expr) -> Expr:
    """Return the derivative of :func:`row_vjp` along the tangents of row and gradient."""
    first = _pulled_back(prepared)
    second = where(isnan(first), first, tangent(first, scales_in(total(prepared))))
    return where(_is_zero_row(Y) & _is_zero_row(Y_TANGENT), 0, second)
