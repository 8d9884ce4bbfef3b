"""Evaluate expressions on a few rows or pairs, with the features in the vector lanes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from skdist_kernels.cpu.dense import order
from skdist_kernels.cpu.llvm.ir import I32, Code, Pointer, Value
from skdist_kernels.cpu.llvm.render import Reducer, Scope, reducer_for
from skdist_kernels.cpu.llvm.transpose import by_lane, features_at_once, joined, transposed
from skdist_kernels.expression import REDUCTIONS, X_WORD, Y_WORD, Expr, X, Y, walk
from skdist_kernels.formula import Formula, Parameters

Group = list[Pointer]
"""A row for each *member* of a group of pairs that are computed together."""

_FLOAT_LEAVES = {"x": X, "y": Y}
_WORD_LEAVES = {"x": X_WORD, "y": Y_WORD}


def scalar_scope(parameters: Parameters, param_buffer: Pointer) -> Scope:
    """Return a scope that knows the scalars in one row of a parameter buffer."""
    scalars = {node: param_buffer[index] for index, node in enumerate(parameters.scalars)}
    return Scope(param_buffer.code, param_buffer.element, scalars)


def vector_pointers(
    parameters: Parameters, param_buffer: Pointer, length: Value
) -> dict[Expr, Pointer]:
    """Return where each vector starts in one row of a parameter buffer."""
    first = param_buffer + len(parameters.scalars)
    return {node: first + length * index for index, node in enumerate(parameters.vectors)}


def row_leaf(side: str, row: Pointer) -> Expr:
    """Return the leaf that stands for the elements of ``row``, which are floats or words."""
    return _WORD_LEAVES[side] if row.element == I32 else _FLOAT_LEAVES[side]


class AlongRows:
    """Rows of ``n_features`` elements, and what has been computed of them so far.

    Each leaf has a row for each member of a group, and a reduction then has a lane for each.
    Reductions can nest only in a group of one.
    """

    def __init__(self, scope: Scope, sources: dict[Expr, Group], n_features: Value) -> None:
        self.scope = scope
        self.sources = sources
        self.n_features = n_features
        self.code = scope.code
        self.n_members = max(len(group) for group in sources.values())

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
        n_members = max(len(group) for group in groups.values())
        vectors = vector_pointers(parameters, param_buffer, n_features)
        sources = {node: [vector] * n_members for node, vector in vectors.items()}
        sources |= {row_leaf(side, group[0]): group for side, group in groups.items()}
        return cls(scalar_scope(parameters, param_buffer), sources, n_features)

    def branched(self) -> AlongRows:
        """Return a copy for use under a condition, whose values must not be used after it."""
        return AlongRows(self.scope.given({}), self.sources, self.n_features)

    def evaluate(self, root: Expr) -> Value:
        """Return the value of an expression that has one for the whole row."""
        self.reduce([root])
        return self.scope.evaluate(root).spread(self.n_members)

    def reduce(self, roots: Sequence[Expr]) -> None:
        """Make the reductions in ``roots`` known, with one pass for each level of nesting."""
        while pending := self._pending(roots):
            ready = [node for node in pending if not self._pending(node.args)]
            # The reductions that must keep the shared order have a pass of their own.
            passes: dict[bool, list[Reducer]] = {}
            for node in ready:
                passes.setdefault(is_ordered(node), []).append(reducer_for(node, self.scope.real))
            for keeps_order, reducers in passes.items():
                self._write_pass(reducers, keeps_order)

    def each_feature(self, root: Expr, take: Callable[[Value, Value], None]) -> None:
        """Call ``take(feature, values)`` so as to cover one row with the values of ``root``."""
        self.reduce([root])
        for feature, width in self.code.vector_loop(0, self.n_features, order.LANES):
            values = self._at(feature, width).evaluate(root)
            take(feature, values.spread(width))

    def _pending(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return the reductions that ``roots`` still need."""
        known = self.scope.known
        nodes = walk(roots, known.__contains__)
        return [node for node in nodes if node.op in REDUCTIONS and node not in known]

    def _at(self, feature: Value, width: int) -> Scope:
        """Return a scope whose lanes hold ``width`` features of each member, one after another."""
        loaded = {}
        for leaf, group in self.sources.items():
            loaded[leaf] = joined([row.load(feature, width) for row in group])
        return self.scope.given(loaded)

    def _in_turn(self, start: Value) -> Iterator[Scope]:
        """Write loops over the features from ``start`` on, one feature of each member at a time."""
        if self.n_members > 1:
            # The members' lanes are filled more cheaply from a few features of each row at once.
            last_group = list(self.sources.values())[-1]
            at_once = features_at_once(last_group[0])
            first_single = self.n_features & -at_once
            with self.code.loop(start, first_single, at_once) as feature:
                by_leaf = [transposed(group, feature) for group in self.sources.values()]
                for values in zip(*by_leaf, strict=True):
                    yield self.scope.given(dict(zip(self.sources, values, strict=True)))
            start = first_single
        with self.code.loop(start, self.n_features) as feature:
            yield self._at(feature, 1)

    def _interleaved(self, start: Value, stop: Value) -> Iterator[Scope]:
        """Write a loop over some features, a vector of each member at a time."""
        with self.code.loop(start, stop, order.LANES) as feature:
            yield self._at(feature, order.LANES)

    def _write_pass(self, reducers: list[Reducer], keeps_order: bool) -> None:
        """Write one pass along the rows, which makes these reductions known."""
        code = self.code
        totals = [code.variable(reducer.identity(code, self.n_members)) for reducer in reducers]

        def add_runs(scopes: Iterator[Scope], runs_per_member: int) -> None:
            width = runs_per_member * self.n_members
            runs = [code.variable(reducer.start(code, width)) for reducer in reducers]
            for scope in scopes:
                for reducer, run in zip(reducers, runs, strict=True):
                    run.value = reducer.step(run.value, scope)
            for reducer, run, total in zip(reducers, runs, totals, strict=True):
                total.value = _merge_lanes(reducer, total.value, run.value)

        if keeps_order:
            n_interleaved = order.n_interleaved(self.n_features)
        else:
            n_interleaved = self.n_features & -order.LANES
        with code.loop(0, n_interleaved, order.SECTION) as start:
            stop = (start + order.SECTION).at_most(n_interleaved)
            add_runs(self._interleaved(start, stop), order.LANES)
        with code.when(n_interleaved < self.n_features):
            add_runs(self._in_turn(n_interleaved), 1)
        for reducer, total in zip(reducers, totals, strict=True):
            self.scope.known[reducer.node] = total.value.cast(self.scope.element(reducer.node))


def _merge_lanes(reducer: Reducer, total: Value, lanes: Value) -> Value:
    """Merge each member's lanes into its own lane of ``total``."""
    n_members = total.width
    if not is_ordered(reducer.node):
        # Any order will do, and merging the two halves of each member's lanes is the quickest.
        while lanes.width > n_members:
            half = lanes.width // n_members // 2
            low = [lane for lane in range(lanes.width) if lane % (2 * half) < half]
            high = [lane + half for lane in low]
            lanes = reducer.merge(lanes.shuffle(low), lanes.shuffle(high))
    if lanes.width == n_members:
        return reducer.merge(total, lanes)
    return functools.reduce(reducer.merge, by_lane(lanes, n_members), total)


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
    """Return the value of ``formula`` for one pair, from its fallback if it fails every guard."""
    code = param_buffer.code
    pair = AlongRows.of(parameters, param_buffer, length, x=x, y=y)
    pair.scope.known.update(known or {})
    pair.reduce(formula.first_pass_roots)
    result = code.variable(pair.evaluate(formula.value))
    if formula.fallback is None:
        return result.value

    # Each guard is tested only if those before it have failed.
    with ExitStack() as nested_branches:
        for guard in formula.guards:
            nested_branches.enter_context(code.when(~pair.evaluate(guard), likely=False))
            pair = pair.branched()
        recompute = outlined_pair_value(formula.fallback, parameters, code)
        result.value = recompute(param_buffer, length, x, y)
    return result.value


def outlined_pair_value(
    formula: Formula, parameters: Parameters, code: Code, known: Sequence[Expr] = ()
) -> Callable[..., Value]:
    """Return :func:`pair_value` as a function outside the caller's body.

    It takes ``(param_buffer, length, x, y)``, and then the value of each ``known`` node.
    """

    def body(
        _: Code, param_buffer: Pointer, length: Value, x: Pointer, y: Pointer, *values: Value
    ) -> Value:
        given = dict(zip(known, values, strict=True))
        return pair_value(formula, parameters, param_buffer, length, x, y, known=given)

    return code.function(body)
