"""Evaluate expressions on one row or one pair, with the features in the vector lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from skdist_kernels.cpu import order
from skdist_kernels.cpu.ir import Code, Pointer, Value
from skdist_kernels.cpu.render import Reducer, Scope, reducer_for
from skdist_kernels.expression import REDUCTIONS, X_WORD, Y_WORD, Expr, X, Y, reductions, walk
from skdist_kernels.formula import Formula, Parameters

_LEAVES = {"x": (X, X_WORD), "y": (Y, Y_WORD)}


def scalar_scope(parameters: Parameters, table: Pointer) -> Scope:
    """A scope that knows the scalars in one row of a parameter table."""
    scalars = {node: table[index] for index, node in enumerate(parameters.scalars)}
    return Scope(table.code, table.element, scalars)


def vector_pointers(parameters: Parameters, table: Pointer, length: Value) -> dict[Expr, Pointer]:
    first = table + len(parameters.scalars)
    return {node: first + length * index for index, node in enumerate(parameters.vectors)}


def row_leaf(side: str, row: Pointer) -> Expr:
    """The leaf that stands for the elements of ``row``."""
    return _LEAVES[side][hasattr(row.element, "width")]


class AlongRows:
    """Rows of ``n_features`` elements, and what has been computed of them so far."""

    def __init__(self, scope: Scope, sources: dict[Expr, Pointer], n_features: Value) -> None:
        self.scope, self.sources, self.n_features = scope, sources, n_features
        self.code = scope.code

    @classmethod
    def of(
        cls, parameters: Parameters, table: Pointer, n_features: Value, **rows: Pointer
    ) -> AlongRows:
        """Start on the rows ``x`` and ``y``, or on one of them."""
        sources = vector_pointers(parameters, table, n_features)
        sources |= {row_leaf(side, row): row for side, row in rows.items()}
        return cls(scalar_scope(parameters, table), sources, n_features)

    def branched(self) -> AlongRows:
        """A copy for use under a condition."""
        return AlongRows(self.scope.given({}), self.sources, self.n_features)

    def evaluate(self, root: Expr) -> Value:
        """The value of an expression that has one for the whole row."""
        self.reduce([root])
        return self.scope.evaluate(root)

    def reduce(self, roots: Sequence[Expr]) -> None:
        """Make the reductions in ``roots`` known, with one pass for each level of nesting."""
        known = self.scope.known
        while pending := [n for n in walk(roots, known.__contains__) if self._is_pending(n)]:
            ready = [n for n in pending if not any(map(self._is_pending, reductions(n.args)))]
            for ordered in {is_ordered(node): None for node in ready}:
                group = [node for node in ready if is_ordered(node) == ordered]
                self._run([reducer_for(node, self.scope.real) for node in group], ordered)

    def each_feature(self, root: Expr, take: Callable[[Value, Value], None]) -> None:
        """Call ``take(feature, values)`` so as to cover the row with the values of ``root``."""
        self.reduce([root])
        whole = self.n_features & -order.LANES
        for start, stop, width in ((0, whole, order.LANES), (whole, self.n_features, 1)):
            with self.code.loop(start, stop, width) as feature:
                take(feature, self._at(feature, width).evaluate(root).spread(width))

    def _is_pending(self, node: Expr) -> bool:
        return node.op in REDUCTIONS and node not in self.scope.known

    def _at(self, feature: Value, width: int) -> Scope:
        return self.scope.given({n: row.load(feature, width) for n, row in self.sources.items()})

    def _run(self, reducers: list[Reducer], ordered: bool) -> None:
        code = self.code
        totals = [code.variable(reducer.identity(code, 1)) for reducer in reducers]

        def add_runs(start: Value, stop: Value, width: int) -> None:
            runs = [code.variable(reducer.start(code, width)) for reducer in reducers]
            with code.loop(start, stop, width) as feature:
                scope = self._at(feature, width)
                for reducer, run in zip(reducers, runs, strict=True):
                    run.value = reducer.step(run.value, scope)
            for reducer, run, total in zip(reducers, runs, totals, strict=True):
                total.value = _merge_lanes(reducer, total.value, run.value)

        dealt = order.n_dealt(self.n_features) if ordered else self.n_features & -order.LANES
        with code.loop(0, dealt, order.SECTION) as start:
            add_runs(start, (start + order.SECTION).at_most(dealt), order.LANES)
        with code.when(dealt < self.n_features):
            add_runs(dealt, self.n_features, 1)
        for reducer, total in zip(reducers, totals, strict=True):
            self.scope.known[reducer.node] = total.value.cast(self.scope.element(reducer.node))


def _merge_lanes(reducer: Reducer, total: Value, lanes: Value) -> Value:
    if not is_ordered(reducer.node):
        while lanes.width > 1:
            half = lanes.width // 2
            lanes = reducer.merge(lanes.shuffle(range(half)), lanes.shuffle(range(half, 2 * half)))
    if lanes.width == 1:
        return reducer.merge(total, lanes)
    for lane in range(lanes.width):
        total = reducer.merge(total, lanes.shuffle([lane]))
    return total


def is_ordered(reduction: Expr) -> bool:
    """Whether tiles compute this reduction too, and its bits depend on the order of its terms."""
    return reduction.op == "sum" and reduction.kind == "float" and len(reduction.sides) == 2


def pair_value(
    formula: Formula, parameters: Parameters, table: Pointer, length: Value, x: Pointer, y: Pointer
) -> Value:
    """The value of ``formula`` for one pair, from its fallback if need be."""
    code = table.code
    pair = AlongRows.of(parameters, table, length, x=x, y=y)
    pair.reduce([formula.value, *formula.trusted[:1]])
    result = code.variable(pair.evaluate(formula.value))

    def doubt(pair: AlongRows, tests: Sequence[Expr], fallback: Formula) -> None:
        if not tests:
            result.value = outlined_pair_value(fallback, parameters, table, length, x, y)
            return
        with code.when(~pair.evaluate(tests[0]), likely=False):
            doubt(pair.branched(), tests[1:], fallback)

    if formula.fallback:
        doubt(pair, formula.trusted, formula.fallback)
    return result.value


def outlined_pair_value(
    formula: Formula, parameters: Parameters, table: Pointer, length: Value, x: Pointer, y: Pointer
) -> Value:
    def body(code: Code, table: Pointer, length: Value, x: Pointer, y: Pointer) -> Value:
        return pair_value(formula, parameters, table, length, x, y)

    return table.code.outline(body, table, length, x, y)
