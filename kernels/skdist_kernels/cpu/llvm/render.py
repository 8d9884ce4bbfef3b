"""Turn expressions into vector instructions, and reductions into the steps of a loop."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping

import numpy as np

from skdist_kernels.cpu.llvm import elementary
from skdist_kernels.cpu.llvm.ir import F64, I8, I32, Code, Element, Value, size_of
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
    """Return the larger of the two, or NaN if either is."""
    return ((a > b) | a.ne(a)).select(a, b)


def _minimum(a: Value, b: Value) -> Value:
    """Return the smaller of the two, or NaN if either is."""
    return ((a < b) | a.ne(a)).select(a, b)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda first, *others: first.intrinsic(name, *others)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": operator.abs,
    "copysign": _intrinsic("copysign"),
    "sqrt": square_root,
    "minimum": _minimum,
    "maximum": _maximum,
    "round": _intrinsic("rint"),
    "floor": _intrinsic("floor"),
    "fmod": elementary.fmod,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "atan": elementary.atan,
    "sin": _intrinsic("sin"),
    "cos": _intrinsic("cos"),
    "pow": elementary.power,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.eq,
    "ne": Value.ne,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": Value.select,
    "popcount": _intrinsic("ctpop"),
}
"""For each ``op`` of an expression, the function that writes its instructions."""


def _is_nan_test(node: Expr) -> bool:
    return bool(node.args) and node == isnan(node.args[0])


class Scope:
    """The nodes whose values are known at some point of a kernel.

    Attributes
    ----------
    real : Element
        The type of the arithmetic, which is ``F32`` or ``F64``.
    known : dict
        The value of each node that was given, or has been rendered.
    """

    def __init__(self, code: Code, real: Element, known: Mapping[Expr, Value]) -> None:
        self.code = code
        self.real = real
        self.known = dict(known)

    def given(self, more: Mapping[Expr, Value]) -> Scope:
        """Return an inner scope that knows more. What it computes is not seen from this one."""
        return Scope(self.code, self.real, {**self.known, **more})

    def element(self, node: Expr) -> Element:
        """Return the type of a node that is a number."""
        return I32 if node.kind == "word" else self.real

    def evaluate(self, root: Expr) -> Value:
        """Render ``root``, whose rows, parameters and reductions must be known."""
        for node in walk([root], self.known.__contains__):
            if node not in self.known:
                self.known[node] = self._render(node)
        return self.known[root]

    def _render(self, node: Expr) -> Value:
        """Write the instructions for one node, whose arguments are known."""
        if isinstance(node.label, float):
            return self.code.constant(node.label, self.real)
        args = [self.known[arg] for arg in node.args]
        if node.op == "add" and node.args[0].op == "mul" and node.args[1].op == "constant":
            first_factor, second_factor = map(self.evaluate, node.args[0].args)
            return first_factor.fma(second_factor, args[1])
        if node.op == "or" and all(map(_is_nan_test, node.args)):
            # This is one comparison. LLVM would test a broadcast value alone, and spread that.
            tested = [self.evaluate(test.args[0]) for test in node.args]
            a, b = self.code.align(*tested)
            return Value(self.code, self.code.builder.fcmp_unordered("uno", a.raw, b.raw))
        if node.op == "to_float":
            return args[0].cast(self.real)
        if node.label == ROUGH_ENDS:
            return _OPERATIONS[node.op](*args, rough_ends=True)
        return _OPERATIONS[node.op](*args)


class Reducer:
    """Writes the steps of one reduction. This class adds up, and its subclasses do otherwise.

    The terms come in *runs*. A run begins with ``start``, takes a ``step`` for each term, and ends
    with ``close``. Its result is then given to ``merge``, with the total so far.
    """

    max_run = 128
    """The most terms in a run. Rounding error grows with it, and merging more often costs time."""
    n_registers = 1
    """The registers that one vector of running sums takes."""

    def __init__(self, node: Expr, element: Element) -> None:
        self.node = node
        self.term = node.args[0]
        self.element = element

    def identity(self, code: Code, width: int) -> Value:
        """Return the value that merging leaves unchanged."""
        return code.constant(0, self.element, width)

    def start(self, code: Code, width: int) -> Value:
        return self.identity(code, width)

    def step(self, running: Value, scope: Scope) -> Value:
        if self.term.op == "mul" and running.element == scope.real:
            first_factor, second_factor = map(scope.evaluate, self.term.args)
            return first_factor.fma(second_factor, running)
        return self.merge(running, scope.evaluate(self.term).cast(self.element))

    def close(self, running: Value) -> Value:
        return running

    def merge(self, a: Value, b: Value) -> Value:
        return a + b


class _Maximum(Reducer):
    """Keeps the largest term, or NaN if there is one."""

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
    """A step adds up to 8 to a byte, which must not overflow."""

    def start(self, code: Code, width: int) -> Value:
        return code.constant(0, I8, size_of(I32) * width)

    def step(self, running: Value, scope: Scope) -> Value:
        words = scope.evaluate(self.term.args[0])
        return running + words.view(I8).intrinsic("ctpop")

    def close(self, running: Value) -> Value:
        words = running.view(I32)
        even_bytes = words & 0x00FF00FF
        odd_bytes = (words >> 8) & 0x00FF00FF
        halves = even_bytes + odd_bytes
        return (halves & 0xFFFF) + (halves >> 16)


class _FractionSum(Reducer):
    """Adds up quotients on a common denominator, and divides only once a run.

    The running value holds the numerators of all lanes, and then their denominators.
    """

    max_run = int(np.finfo(np.float64).maxexp // math.log2(MAX_SHARED_DIVISOR))
    """The product of so many divisors stays within the range of float64."""
    n_registers = 2

    def start(self, code: Code, width: int) -> Value:
        zeros = code.constant(0, self.element, width)
        ones = code.constant(1, self.element, width)
        return joined([zeros, ones])

    def step(self, running: Value, scope: Scope) -> Value:
        numerator, denominator = running.halves()
        dividend, divisor = map(scope.evaluate, self.term.args)
        new_numerator = numerator.fma(divisor, dividend * denominator)
        return joined([new_numerator, denominator * divisor])

    def close(self, running: Value) -> Value:
        numerator, denominator = running.halves()
        return numerator / denominator


def tile_reducer_for(node: Expr, real: Element, target: Target) -> Reducer:
    """Return the reducer for a tile, whose runs are short enough to stay in a cheaper form."""
    [term] = node.args
    if term.label == SHARED_DIVISION:
        return _FractionSum(node, real)
    if term.op == "popcount" and not target.counts_words:
        return _ByteCounter(node, I32)
    return reducer_for(node, real)


def reducer_for(node: Expr, real: Element) -> Reducer:
    """Return the reducer for a loop along rows, whose arithmetic is in ``real``."""
    if node.op == "max":
        return _Maximum(node, real)
    if node.kind == "word":
        return Reducer(node, I32)
    # A row's own sums are cheap, and their error would be shared by every pair that it is in.
    needs_both_rows = len(node.sides) == 2
    return Reducer(node, real if needs_both_rows else F64)
