"""Evaluate expressions on a few rows or pairs, with the features in the vector lanes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from skdist_kernels.cpu.dense import order
from skdist_kernels.cpu.llvm.ir import Code, Pointer, Value
from skdist_kernels.cpu.llvm.render import Reducer, Scope, reducer_for
from skdist_kernels.cpu.llvm.transpose import by_lane, features_at_once, joined, transposed
from skdist_kernels.expression import REDUCTIONS, X_WORD, Y_WORD, Expr, X, Y, walk
from skdist_kernels.formula import Formula, Parameters

Group = list[Pointer]
_LEAVES = {"x": (X, X_WORD), "y": (Y, Y_WORD)}


def scalar_scope(parameters: Parameters, param_buffer: Pointer) -> Scope:
    """A scope that knows the scalars in one row of a parameter buffer."""
    scalars = {node: param_buffer[index] for index, node in enumerate(parameters.scalars)}
    return Scope(param_buffer.code, param_buffer.element, scalars)


def vector_pointers(
    parameters: Parameters, param_buffer: Pointer, length: Value
) -> dict[Expr, Pointer]:
    first = param_buffer + len(parameters.scalars)
    return {node: first + length * index for index, node in enumerate(parameters.vectors)}


def row_leaf(side: str, row: Pointer) -> Expr:
    """The leaf that stands for the elements of ``row``."""
    return _LEAVES[side][hasattr(row.element, "width")]


class AlongRows:
    """Rows of ``n_features`` elements, and what has been computed of them so far.

    Each leaf has a row for each member of a group, and a reduction then has a lane for each.
    Reductions can nest only in a group of one.
    """

    def __init__(self, scope: Scope, sources: dict[Expr, Group], n_features: Value) -> None:
        self.scope, self.sources, self.n_features = scope, sources, n_features
        self.code, self.size = scope.code, max(map(len, sources.values()))

    @classmethod
    def of(
        cls,
        parameters: Parameters,
        param_buffer: Pointer,
        n_features: Value,
        **rows: Pointer | Group,
    ) -> AlongRows:
        """Start on the rows ``x`` and ``y``, or on one of them."""
        groups = {side: [row] if isinstance(row, Pointer) else row for side, row in rows.items()}
        size = max(map(len, groups.values()))
        vectors = vector_pointers(parameters, param_buffer, n_features)
        sources = {node: [vector] * size for node, vector in vectors.items()}
        sources |= {row_leaf(side, group[0]): group for side, group in groups.items()}
        return cls(scalar_scope(parameters, param_buffer), sources, n_features)

    def branched(self) -> AlongRows:
        """A copy for use under a condition."""
        return AlongRows(self.scope.given({}), self.sources, self.n_features)

    def evaluate(self, root: Expr) -> Value:
        """The value of an expression that has one for the whole row."""
        self.reduce([root])
        return self.scope.evaluate(root).spread(self.size)

    def reduce(self, roots: Sequence[Expr]) -> None:
        """Make the reductions in ``roots`` known, with one pass for each level of nesting."""
        while pending := self._pending(roots):
            ready = [node for node in pending if not self._pending(node.args)]
            for ordered in {is_ordered(node): None for node in ready}:
                alike = [node for node in ready if is_ordered(node) == ordered]
                self._run([reducer_for(node, self.scope.real) for node in alike], ordered)

    def each_feature(self, root: Expr, take: Callable[[Value, Value], None]) -> None:
        """Call ``take(feature, values)`` so as to cover one row with the values of ``root``."""
        self.reduce([root])
        whole = self.n_features & -order.LANES
        for start, stop, width in ((0, whole, order.LANES), (whole, self.n_features, 1)):
            with self.code.loop(start, stop, width) as feature:
                take(feature, self._at(feature, width).evaluate(root).spread(width))

    def _pending(self, roots: Sequence[Expr]) -> list[Expr]:
        """The reductions that ``roots`` still need."""
        known = self.scope.known
        return [n for n in walk(roots, known.__contains__) if n.op in REDUCTIONS and n not in known]

    def _at(self, feature: Value, width: int) -> Scope:
        """The lanes hold ``width`` features of the first member, then of the second, and so on."""
        return self.scope.given(
            {
                leaf: joined([row.load(feature, width) for row in group])
                for leaf, group in self.sources.items()
            }
        )

    def _in_turn(self, start: Value) -> Iterator[Scope]:
        """Write loops over the features from ``start`` on, one feature of each member at a time."""
        if self.size > 1:
            step = features_at_once(next(reversed(self.sources.values()))[0])
            first, start = start, self.n_features & -step
            with self.code.loop(first, start, step) as feature:
                columns = [transposed(group, feature) for group in self.sources.values()]
                for values in zip(*columns, strict=True):
                    yield self.scope.given(dict(zip(self.sources, values, strict=True)))
        with self.code.loop(start, self.n_features) as feature:
            yield self._at(feature, 1)

    def _interleaved(self, start: Value, stop: Value) -> Iterator[Scope]:
        with self.code.loop(start, stop, order.LANES) as feature:
            yield self._at(feature, order.LANES)

    def _run(self, reducers: list[Reducer], ordered: bool) -> None:
        code = self.code
        totals = [code.variable(reducer.identity(code, self.size)) for reducer in reducers]

        def add_runs(scopes: Iterator[Scope], width: int) -> None:
            runs = [code.variable(reducer.start(code, width * self.size)) for reducer in reducers]
            for scope in scopes:
                for reducer, run in zip(reducers, runs, strict=True):
                    run.value = reducer.step(run.value, scope)
            for reducer, run, total in zip(reducers, runs, totals, strict=True):
                total.value = _merge_lanes(reducer, total.value, run.value)

        interleaved = (
            order.n_interleaved(self.n_features) if ordered else self.n_features & -order.LANES
        )
        with code.loop(0, interleaved, order.SECTION) as start:
            add_runs(
                self._interleaved(start, (start + order.SECTION).at_most(interleaved)), order.LANES
            )
        with code.when(interleaved < self.n_features):
            add_runs(self._in_turn(interleaved), 1)
        for reducer, total in zip(reducers, totals, strict=True):
            self.scope.known[reducer.node] = total.value.cast(self.scope.element(reducer.node))


def _merge_lanes(reducer: Reducer, total: Value, lanes: Value) -> Value:
    """Merge each member's lanes into its own lane of ``total``."""
    size = total.width
    while lanes.width > size and not is_ordered(reducer.node):
        half = lanes.width // size // 2
        low = [lane for lane in range(lanes.width) if lane % (2 * half) < half]
        lanes = reducer.merge(lanes.shuffle(low), lanes.shuffle([lane + half for lane in low]))
    if lanes.width == size:
        return reducer.merge(total, lanes)
    return functools.reduce(reducer.merge, by_lane(lanes, size), total)


def is_ordered(reduction: Expr) -> bool:
    """Whether tiles compute this reduction too, and its bits depend on the order of its terms."""
    return reduction.op == "sum" and reduction.kind == "float" and len(reduction.sides) == 2


def pair_value(
    formula: Formula,
    parameters: Parameters,
    param_buffer: Pointer,
    length: Value,
    x: Pointer,
    y: Pointer,
    *,
    known: Mapping[Expr, Value] | None = None,
) -> Value:
    """The value of ``formula`` for one pair, from its fallback if need be."""
    code = param_buffer.code
    pair = AlongRows.of(parameters, param_buffer, length, x=x, y=y)
    pair.scope.known.update(known or {})
    pair.reduce([formula.value, *formula.guards[:1]])
    result = code.variable(pair.evaluate(formula.value))

    def needs_recompute(pair: AlongRows, tests: Sequence[Expr], fallback: Formula) -> None:
        if not tests:
            result.value = outlined_pair_value(fallback, parameters, code)(
                param_buffer, length, x, y
            )
            return
        with code.when(~pair.evaluate(tests[0]), likely=False):
            needs_recompute(pair.branched(), tests[1:], fallback)

    if formula.fallback:
        needs_recompute(pair, formula.guards, formula.fallback)
    return result.value


def outlined_pair_value(
    formula: Formula, parameters: Parameters, code: Code, known: Sequence[Expr] = ()
) -> Callable[..., Any]:
    """The same as a function outside the caller's body.

    It takes ``(param_buffer, length, x, y)``, and then the value of each ``known`` node.
    """

    def body(_: Code, param_buffer: Pointer, length: Value, x: Any, y: Any, *values: Any) -> Value:
        given = dict(zip(known, values, strict=True))
        return pair_value(formula, parameters, param_buffer, length, x, y, known=given)

    return code.function(body)
