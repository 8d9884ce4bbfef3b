"""The loop that searches a k-d tree around the references, nearest box first.

Level 0 holds the rows themselves, and an entry of each further level is the box around a *node*:
``FAN`` entries of the level below. All entries of a node are measured at once. Those within the
pruning radius are opened, or at level 0 computed directly, so the tree changes no result.

``boxes`` has shape (nodes, features, FAN). ``levels`` says, for each level, at which node its low
corners begin and its high ones. ``order`` gives the reference at each place of level 0.
``groups`` is read only for a sink that has them. It is laid out as the low corners are, and holds
the group that all rows in an entry share, or ``MIXED``. A query skips the entries of its own group.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from skdist_kernels.cpu.dense.along_rows import outlined_pair_value, scalar_scope, vector_pointers
from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.ir import F32, I32, I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.sinks.selections import ZOOM, Selection
from skdist_kernels.expression import Expr, square, vector
from skdist_kernels.formula import BOUND, Formula, Parameters
from skdist_kernels.lazy import bounded_cache

_FAN_BITS = 4
FAN = 2**_FAN_BITS
MAX_FEATURES = 16
MIXED = -1
_MAX_LEVELS = 64 // _FAN_BITS
_CLOSED = np.iinfo(np.int32).max
_UNDERFLOW = float(np.finfo(np.float32).tiny)  # Smaller sums of squares are inaccurate.


class KDTree(NamedTuple):
    boxes: np.ndarray
    levels: np.ndarray
    order: np.ndarray
    groups: np.ndarray = np.empty((0, FAN), np.int32)


class TreeLoop:
    """A compiled search. Rows whose value is within ``BOUND`` are at most ``radius`` apart.

    Gaps are multiplied by the scalar ``zoom`` before they are squared, which keeps them in range.
    A periodic search reads the vectors ``box`` and ``per_box``, which are 0 on an open axis.
    """

    def __init__(
        self, formula: Formula, radius: Expr, is_periodic: bool, dtype: np.dtype, sink: Selection
    ) -> None:
        self.formula, self.is_periodic, self.sink = formula, is_periodic, sink
        self.limit = square(radius * ZOOM) + _UNDERFLOW
        self.parameters = Parameters([*formula.roots, self.limit])
        tree = [ArrayType(dtype, 3), ArrayType(np.int64, 2), ArrayType(np.int64, 1)]
        tree.append(ArrayType(np.int32, 2))
        arguments = [*[ArrayType(dtype, 2)] * 2, INTEGER, INTEGER, *tree, *sink.types(dtype)]
        identity = "tree", sink.digest, formula.digest, radius.digest, is_periodic
        self._kernel = build_kernel(self._write, arguments, *identity)

    def __call__(
        self,
        tree: KDTree,
        param_buffer: np.ndarray,
        x: np.ndarray,
        first: int,
        sink_arguments: Any,
        max_steps: int,
    ) -> tuple[int, int]:
        """Search for the rows of ``x`` from ``first`` on, and begin none after ``max_steps``.

        Return the number of steps that were taken, and the next row.
        """
        both = self._kernel((x, param_buffer, first, max_steps) + tree + sink_arguments)
        return divmod(both, len(x) + 1)

    def _write(
        self, code: Code, x: Array, param_buffer: Array, first: Value, max_steps: Value, *rest: Any
    ) -> Value:
        search = _Search(self, param_buffer.data, *rest)
        i, steps = code.variable(first), code.variable(0)
        with code.repeat_while(lambda: (i.value < x.shape[0]) & (steps.value < max_steps)):
            steps.value = steps.value + search.write(i.value, x.row(i.value))
            i.value = i.value + 1
        return steps.value * (x.shape[0] + 1) + i.value


class _Search:
    """Writes the search for one query.

    An entry's *key* is its squared gap as the bits of a float32, which order as integers do. The
    last bits give way to its lane, so that one minimum finds both.
    """

    def __init__(self, loop: TreeLoop, param_buffer: Pointer, *arguments: Any) -> None:
        self.loop, self.param_buffer, self.code = loop, param_buffer, param_buffer.code
        self.boxes, self.levels, self.order, self.groups = arguments[:4]
        self.sink: Selection = loop.sink.bind(self.code, self.code.constant(0), arguments[4:])
        self.n_features = self.boxes.shape[1]
        self.scope = scalar_scope(loop.parameters, param_buffer)
        self.keys = self.code.stack(I32, _MAX_LEVELS * FAN)

    def _highest_key(self, i: Value) -> Value:
        scope = self.scope.given({BOUND: self.sink.bound(i)})
        limit = scope.evaluate(self.loop.limit).cast(F32)
        return (limit < math.inf).select(limit, math.inf).bits() | (FAN - 1)

    def _open(self, i: Value, query: Pointer, level: Value, node: Value) -> None:
        code, lanes = self.code, self.code.lane_numbers(FAN)
        lows, highs = (self.boxes.row(self.levels.row(level)[end] + node) for end in (0, 1))
        squares = code.variable(code.constant(0, query.element, FAN))
        with code.loop(0, self.n_features) as feature:
            low, high = lows.load(feature * FAN, FAN), highs.load(feature * FAN, FAN)
            gap = self._gap(query[feature], low, high, feature) * self.scope.known[ZOOM]
            gap = (gap > 0).select(gap, 0)  # A query with NaN prunes nothing.
            squares.value = gap.fma(gap, squares.value)
        last = ((self.order.shape[0] - 1) >> (level * _FAN_BITS)) - node * FAN
        keys = (squares.value.cast(F32).bits() & -FAN) | lanes
        is_open = lanes <= last.at_most(FAN).cast(I32)
        if self.sink.has_groups:
            groups = self.groups.row(self.levels.row(level)[0] + node).load(0, FAN)
            is_open &= groups.ne(self.sink.own_group(i))
        self.keys[level * FAN] = is_open.select(keys, _CLOSED)

    def _gap(self, value: Value, low: Value, high: Value, feature: Value) -> Value:
        """How far a value lies outside each interval, or a negative number if it is inside."""
        gap = (low - value).at_least(value - high)
        if not self.loop.is_periodic:
            return gap
        vectors = vector_pointers(self.loop.parameters, self.param_buffer, self.n_features)
        box, per_box = (vectors[vector(name)][feature] for name in ("box", "per_box"))
        offset = value - (low + high) * 0.5
        nearest = abs(offset - box * (offset * per_box).intrinsic("rint"))
        return (box > 0).select(nearest - (high - low) * 0.5, gap)

    def _write_recompute(self, i: Value, query: Pointer, node: Value, lane: Value) -> None:
        code, row = self.code, self.code.stack(query.element, MAX_FEATURES)
        j = self.order.data[node * FAN + lane]
        with code.when(self.sink.needs_distance(i, j)):
            with code.loop(0, self.n_features) as feature:
                row[feature] = self.boxes.row(node)[feature * FAN + lane]
            recompute = outlined_pair_value(self.loop.formula, self.loop.parameters, code)
            self.sink.take(i, j, recompute(self.param_buffer, self.n_features, query, row))

    def write(self, i: Value, query: Pointer) -> Value:
        """Write the search, and return its number of steps."""
        code, n_levels = self.code, self.levels.shape[0]
        level, node, steps = code.variable(n_levels - 1), code.variable(0), code.variable(0)
        highest = code.variable(self._highest_key(i))
        self._open(i, query, level.value, node.value)
        with code.repeat_while(lambda: level.value < n_levels):
            keys = self.keys.load(level.value * FAN, FAN)
            lowest = keys.folded(Value.at_most)
            self.keys[level.value * FAN] = keys.eq(lowest).select(_CLOSED, keys)
            lane, steps.value = (lowest & (FAN - 1)).cast(I64), steps.value + 1
            with code.branch(lowest > highest.value) as (is_done, is_near):
                with is_done:
                    level.value, node.value = level.value + 1, node.value >> _FAN_BITS
                with is_near, code.branch(level.value.eq(0)) as (is_row, is_box):
                    with is_row:
                        self._write_recompute(i, query, node.value, lane)
                        highest.value = self._highest_key(i)
                    with is_box:
                        level.value, node.value = level.value - 1, node.value * FAN + lane
                        self._open(i, query, level.value, node.value)
        return steps.value


tree_loop = bounded_cache(TreeLoop)
