"""Turn a Python function of numbers into an expression by calling it once."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from skdist_kernels.expression import (
    Expr,
    apply,
    as_expr,
    at_most,
    isnan,
    log,
    power,
    sqrt,
    square,
    where,
)

MAX_STEPS = 800
"""Expressions are walked by recursion, for which Python allows 1,000 frames."""
_TANH_SATURATION = 20
"""Past this, tanh rounds to 1 in float64, and its exponential would soon overflow in float32."""

_foreign_number: ContextVar[Callable[[object], object] | None] = ContextVar("number", default=None)
"""While a function is traced, what turns a value of another library into a number, if anything."""


def _number(node: Expr) -> Expr:
    """Take a truth as 1 or 0."""
    return where(node, 1, 0) if node.kind == "bool" else node


def _truth(node: Expr) -> Expr:
    """Take a number as true unless it is 0."""
    return node if node.kind == "bool" else node.ne(0)


def _primitive(op: str) -> Callable[..., Expr]:
    return lambda *args: apply(op, *args)


def _sign(a: Expr) -> Expr:
    return where(a > 0, 1, where(a < 0, -1, a * 0))


def _power(base: Expr, exponent: Expr) -> Expr:
    """Raise to a power as NumPy does, which allows a negative base under a whole exponent."""
    if isinstance(exponent.label, float):
        return _constant_power(base, exponent.label)
    is_whole = apply("round", exponent).eq(exponent)
    is_odd = is_whole & apply("round", exponent / 2).ne(exponent / 2)
    size = power(where(is_whole, abs(base), base), exponent)
    return where(exponent.eq(0), 1, where(is_odd & (base < 0), -size, size))


def _constant_power(base: Expr, exponent: float) -> Expr:
    if exponent == 0:
        return as_expr(1)
    if exponent < 0:
        return 1 / _constant_power(base, -exponent)
    direct = power(base, exponent)
    is_whole = exponent % 1 == 0
    if direct.op != "pow" or not is_whole:
        return direct
    size = power(abs(base), exponent)
    is_odd = exponent % 2 == 1
    return size * _sign(base) if is_odd else size


def _tanh(a: Expr) -> Expr:
    grown = apply("expm1", 2 * at_most(a, _TANH_SATURATION))
    return grown / (grown + 2)


def _arctan2(a: Expr, b: Expr) -> Expr:
    divisor = where(b.eq(0), 0, b)  # This turns -0 into +0.
    angle = apply("atan", where(a.eq(0) & b.eq(0), 0, a / divisor))
    return where(b < 0, angle + where(a < 0, -math.pi, math.pi), angle)


def _arcsin(a: Expr) -> Expr:
    return apply("atan", a / sqrt((1 - a) * (1 + a)))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = apply("fmod", a, b)
    return where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


def _hypot(a: Expr, b: Expr) -> Expr:
    big = apply("maximum", abs(a), abs(b))
    small = apply("minimum", abs(a), abs(b))
    return where(big.eq(0) | big.eq(math.inf), big, big * sqrt(1 + square(small / big)))


def _skipping_nan(op: str) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: where(isnan(a), b, where(isnan(b), a, apply(op, a, b)))


_SAME_NAME = "sqrt log log1p exp expm1 sin cos minimum maximum floor fmod"
_RENAMED = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "arctan": "atan",
    "rint": "round",
    "less": "lt",
    "less_equal": "le",
    "equal": "eq",
    "not_equal": "ne",
}
_ON_NUMBERS: dict[str, Callable[..., Expr]] = {
    **{name: _primitive(name) for name in _SAME_NAME.split()},
    **{name: _primitive(op) for name, op in _RENAMED.items()},
    "absolute": abs,
    "fabs": abs,
    "positive": lambda a: a,
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "square": square,
    "reciprocal": lambda a: 1 / a,
    "power": _power,
    "float_power": _power,
    "cbrt": lambda a: _sign(a) * power(abs(a), 1 / 3),
    "sign": _sign,
    "ceil": lambda a: -apply("floor", -a),
    "remainder": _remainder,
    "hypot": _hypot,
    "fmin": _skipping_nan("minimum"),
    "fmax": _skipping_nan("maximum"),
    "log2": lambda a: log(a) * (1 / math.log(2)),
    "log10": lambda a: log(a) * (1 / math.log(10)),
    "exp2": lambda a: power(as_expr(2), a),
    "tan": lambda a: apply("sin", a) / apply("cos", a),
    "arcsin": _arcsin,
    "arccos": lambda a: 2 * apply("atan", sqrt((1 - a) / (1 + a))),
    "arctan2": _arctan2,
    "sinh": lambda a: (apply("expm1", a) - apply("expm1", -a)) / 2,
    "cosh": lambda a: (apply("exp", a) + apply("exp", -a)) / 2,
    "tanh": _tanh,
    "deg2rad": lambda a: a * (math.pi / 180),
    "radians": lambda a: a * (math.pi / 180),
    "isnan": isnan,
    "isinf": lambda a: abs(a).eq(math.inf),
    "isfinite": lambda a: abs(a) < math.inf,
}
_ON_TRUTHS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("logical_and", "bitwise_and"), _primitive("and")),
    **dict.fromkeys(("logical_or", "bitwise_or"), _primitive("or")),
    **dict.fromkeys(("logical_not", "invert"), _primitive("not")),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: (a | b) & ~(a & b)),
}


class _UntraceableError(TypeError):
    """A use of a traced number that has no expression. Its message follows "A Metric cannot"."""


class _Traced(NDArrayOperatorsMixin):
    """Stands for a number, and records what is done to it."""

    def __init__(self, node: Expr) -> None:
        self.node = node

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object
    ) -> _Traced:
        name = ufunc.__name__
        # Augmented assignment passes its left side as `out`, and takes the result all the same.
        if method != "__call__" or set(kwargs) - {"out"}:
            _unsupported(f"np.{name}.{method}" if method != "__call__" else f"np.{name}(...=)")
        if name in _ON_TRUTHS:
            return _Traced(_ON_TRUTHS[name](*(_truth(_node(arg)) for arg in args)))
        if name not in _ON_NUMBERS:
            _unsupported(f"np.{name}")
        return _Traced(_ON_NUMBERS[name](*(_number(_node(arg)) for arg in args)))

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Any, ...],
        kwargs: dict[str, object],
    ) -> object:
        if function is np.where and len(args) == 3:
            condition, *choices = map(_node, args)
            return _Traced(where(_truth(condition), *map(_number, choices)))
        if function is np.clip and len(args) == 3:
            value, low, high = args
            value = value if low is None else np.maximum(value, low)
            return value if high is None else np.minimum(value, high)
        if function is not np.round or len(args) != 1 or kwargs:
            _unsupported(f"np.{function.__name__}")
        return np.rint(args[0])

    def __bool__(self) -> NoReturn:
        raise _UntraceableError(
            "branch on its arguments (if, and, or, min, max). Use "
            "np.where(condition, a, b), & and |, np.minimum and np.maximum."
        )

    def __float__(self) -> NoReturn:
        raise _UntraceableError(
            "turn its arguments into Python numbers. Use NumPy's functions "
            "(np.log, np.sqrt) in place of those of the math module."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name not in _ON_NUMBERS.keys() | {"abs", "pow", "clamp", "sum"}:
            raise AttributeError(f"A traced number has no attribute {name!r}.")
        _unsupported(f"the method .{name}()")

    @classmethod
    def __torch_function__(cls, *arguments: object) -> NoReturn:
        _unsupported("PyTorch's functions or tensors")

    def __getitem__(self, index: object) -> NoReturn:
        _unsupported("indexing")


def _unsupported(what: str) -> NoReturn:
    raise _UntraceableError(
        f"use {what}. It works on single numbers, with arithmetic, comparisons, np.where, np.clip "
        f"and these NumPy functions: {', '.join(sorted(_ON_NUMBERS))}."
    )


def _node(value: object) -> Expr:
    """Return the expression for a traced number or a plain one."""
    if isinstance(value, _Traced):
        return value.node
    as_number = _foreign_number.get()
    if as_number is not None:
        value = as_number(value)
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        _unsupported(f"a value of type {type(value).__name__}")
    return as_expr(float(value))


def _is_deeper_than(root: Expr, limit: int) -> bool:
    """Measure the depth a level at a time, since a recursion might not survive it."""
    level = {root}
    for _ in range(limit + 1):
        level = {arg for node in level for arg in node.args}
    return bool(level)


def trace(
    function: Callable[..., object],
    *args: Expr,
    subject: str = "A Metric",
    way_out: str = "pass a function of two rows as the metric",
    as_number: Callable[[object], object] | None = None,
) -> Expr:
    """Return the number that ``function`` computes from ``args``.

    ``subject`` and ``way_out`` are for messages. ``as_number`` is given each other value that the
    function uses, and may return a number in its place.
    """
    token = _foreign_number.set(as_number)
    try:
        result = _number(_node(function(*map(_Traced, args))))
    except _UntraceableError as error:
        message = f"{subject} cannot {error} For anything else, {way_out}."
        raise TypeError(message).with_traceback(error.__traceback__) from None
    finally:
        _foreign_number.reset(token)
    if _is_deeper_than(result, MAX_STEPS):
        raise ValueError(
            f"{subject} can chain at most {MAX_STEPS} steps, each using the result of the last. "
            f"For a longer one, {way_out}."
        )
    return result
