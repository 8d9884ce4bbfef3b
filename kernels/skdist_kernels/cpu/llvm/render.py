"""Expressions as vector instructions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from skdist_kernels.cpu.llvm import elementary
from skdist_kernels.cpu.llvm.ir import F64, I8, I32, Code, Value
from skdist_kernels.cpu.llvm.square_root import square_root
from skdist_kernels.cpu.llvm.target import Target
from skdist_kernels.cpu.llvm.transpose import joined
from skdist_kernels.expression import (
    MAX_SHARED_DIVISOR,
    ROUGH_ENDS,
    SHARED_DIVISION,
    Expr,
    isnan,
    walk,
)


def _maximum(a: Value, b: Value) -> Value:
    return ((a > b) | a.ne(a)).select(a, b)


def _minimum(a: Value, b: Value) -> Value:
    return ((a < b) | a.ne(a)).select(a, b)


def _llvm(name: str) -> Callable[[Value], Value]:
    return lambda value: value.intrinsic(name)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "lt", "le")},
    **{op: getattr(elementary, op) for op in ("log", "log1p", "exp", "expm1", "atan")},
    **{op: _llvm(op) for op in ("floor", "sin", "cos")},
    "sqrt": square_root,
    "div": operator.truediv,
    "fmod": elementary.fmod,
    "pow": elementary.power,
    "round": _llvm("rint"),
    "copysign": lambda size, sign: size.intrinsic("copysign", sign),
    "minimum": _minimum,
    "maximum": _maximum,
    "eq": Value.eq,
    "ne": Value.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": Value.select,
    "popcount": _llvm("ctpop"),
}


class Scope:
    """The nodes whose values are known at some point of a kernel."""

    def __init__(self, code: Code, real: Any, known: Mapping[Expr, Value]) -> None:
        self.code, self.real, self.known = code, real, dict(known)

    def given(self, more: Mapping[Expr, Value]) -> Scope:
        """An inner scope. What it computes is not seen from this one."""
        return Scope(self.code, self.real, {**self.known, **more})

    def element(self, node: Expr) -> Any:
        return I32 if node.kind == "word" else self.real

    def evaluate(self, root: Expr) -> Value:
        """Render ``root``, whose rows, parameters and reductions must be known."""
        for node in walk([root], self.known.__contains__):
            if node not in self.known:
                self.known[node] = self._render(node)
        return self.known[root]

    def _render(self, node: Expr) -> Value:
        if isinstance(node.label, float):
            return self.code.constant(node.label, self.real)
        args = [self.known[arg] for arg in node.args]
        if node.op == "add" and node.args[0].op == "mul" and node.args[1].op == "constant":
            a, b = map(self.evaluate, node.args[0].args)
            return a.fma(b, args[1])
        if node.op == "or" and all(arg.args and arg == isnan(arg.args[0]) for arg in node.args):
            # One comparison, where LLVM would test a broadcast value as a scalar and spread that.
            a, b = self.code.align(*(self.evaluate(arg.args[0]) for arg in node.args))
            return Value(self.code, self.code.builder.fcmp_unordered("uno", a.raw, b.raw))
        if node.label == ROUGH_ENDS:
            return _OPERATIONS[node.op](*args, rough_ends=True)
        return args[0].cast(self.real) if node.op == "to_float" else _OPERATIONS[node.op](*args)


class Reducer:
    """How one reduction runs: ``start``, a ``step`` for each term, ``close``, then ``merge``."""

    max_run = 128
    """Terms in one running sum. Rounding error grows with it; merging often costs time."""
    n_registers = 1
    """For one vector of running sums."""

    def __init__(self, node: Expr, element: Any) -> None:
        self.node, self.term, self.element = node, node.args[0], element

    def identity(self, code: Code, width: int) -> Value:
        """What merging leaves unchanged."""
        return code.constant(0, self.element, width)

    def start(self, code: Code, width: int) -> Value:
        return self.identity(code, width)

    def step(self, running: Value, scope: Scope) -> Value:
        if self.term.op == "mul" and running.element == scope.real:
            a, b = map(scope.evaluate, self.term.args)
            return a.fma(b, running)
        return self.merge(running, scope.evaluate(self.term).cast(self.element))

    def close(self, running: Value) -> Value:
        return running

    def merge(self, a: Value, b: Value) -> Value:
        return a + b


class _Maximum(Reducer):
    def identity(self, code: Code, width: int) -> Value:
        return code.constant(0 if self.term.op == "abs" else -math.inf, self.element, width)

    def step(self, running: Value, scope: Scope) -> Value:
        return self.merge(running, scope.evaluate(self.term))

    def merge(self, a: Value, b: Value) -> Value:
        if self.term.op != "abs":
            return _maximum(a, b)
        # Without a sign, floats order as their bits do, with NaN on top.
        return a.bits().at_least(b.bits()).view(a.element)


class _ByteCounter(Reducer):
    """Counts bits byte by byte, and adds up the four bytes of a word only once a run."""

    max_run = 255 // 8

    def start(self, code: Code, width: int) -> Value:
        return code.constant(0, I8, 4 * width)

    def step(self, running: Value, scope: Scope) -> Value:
        return running + scope.evaluate(self.term.args[0]).view(I8).intrinsic("ctpop")

    def close(self, running: Value) -> Value:
        words = running.view(I32)
        halves = (words & 0x00FF00FF) + ((words >> 8) & 0x00FF00FF)
        return (halves & 0xFFFF) + (halves >> 16)


class _FractionSum(Reducer):
    """Keeps a run as numerators followed by denominators, in runs too short to leave the range."""

    max_run = int(np.finfo(np.float64).maxexp // math.log2(MAX_SHARED_DIVISOR))
    n_registers = 2

    def start(self, code: Code, width: int) -> Value:
        return joined([code.constant(number, self.element, width) for number in (0, 1)])

    def step(self, running: Value, scope: Scope) -> Value:
        (above, below), (a, b) = running.halves(), map(scope.evaluate, self.term.args)
        return joined([above.fma(b, a * below), below * b])

    def close(self, running: Value) -> Value:
        return operator.truediv(*running.halves())


def tile_reducer_for(node: Expr, real: Any, target: Target) -> Reducer:
    """A tile's runs are short, so some sums can stay in a cheaper form until they end."""
    if node.args[0].label == SHARED_DIVISION:
        return _FractionSum(node, real)
    if node.args[0].op == "popcount" and not target.counts_words:
        return _ByteCounter(node, I32)
    return reducer_for(node, real)


def reducer_for(node: Expr, real: Any) -> Reducer:
    if node.op == "max":
        return _Maximum(node, real)
    if node.kind == "word":
        return Reducer(node, I32)
    # A row's own sums are cheap, and their error would be shared by every pair that it is in.
    return Reducer(node, real if len(node.sides) == 2 else F64)
