"""The loop that searches a k-d tree around the references, nearest box first.

Level 0 holds the rows themselves, and an entry of each further level is the box around a *node*:
``FAN`` entries of the level below. All entries of a node are measured at once. Those within the
pruning radius are opened, or at level 0 computed directly, so the tree changes no result.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.dense.along_rows import outlined_pair_value, scalar_scope, vector_pointers
from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType
from skdist_kernels.cpu.llvm.compile import build_kernel
from skdist_kernels.cpu.llvm.ir import F32, I32, I64, Array, Code, Pointer, Value
from skdist_kernels.cpu.sinks.selections import Selection
from skdist_kernels.expression import Expr, scalar, square, vector
from skdist_kernels.formula import BOUND, Formula, Parameters
from skdist_kernels.lazy import bounded_cache

_FAN_BITS = 4
FAN = 2**_FAN_BITS
"""The entries of a node, which fill one or two vectors."""
MAX_FEATURES = 16
"""The kernel has room on its stack for a row of so many features. Wider boxes rule little out."""
MIXED = -1
"""The mark of an entry whose allowed rows are not all in one group."""
EMPTY = int(np.iinfo(np.int32).max)
"""The mark of an entry that has no allowed row."""
LOW_CORNERS = 0
HIGH_CORNERS = 1
"""The two columns of ``KDTree.levels``."""

_SCALE = scalar("tree_scale")
_MAX_LEVELS = 64 // _FAN_BITS
_CLOSED = int(np.iinfo(np.int32).max)
"""The key of an entry that needs no visit, or has had one. It is above the bits of infinity."""
_UNDERFLOW = float(np.finfo(np.float32).tiny)
"""Keys are float32, so a smaller sum of squares is inaccurate and must rule nothing out."""


class KDTree(NamedTuple):
    """The arrays of a tree.

    Attributes
    ----------
    boxes : shape (nodes, features, FAN). It holds the corners of the entries of all levels.
    levels : shape (levels, 2). It has the node of ``boxes`` at which each level's low corners
        begin, and that for its high corners. At level 0 the two are the same.
    order : the reference at each place of level 0.
    marks : shape (nodes, FAN), laid out as the low corners are, or without nodes. It has the group
        that all allowed rows in an entry share, or ``MIXED``, or ``EMPTY``.
    """

    boxes: Argument
    levels: Argument
    order: Argument
    marks: Argument = np.empty((0, FAN), np.int32)


class TreeLoop:
    """A compiled search. Rows whose value is within ``BOUND`` are at most ``radius`` apart.

    Gaps are multiplied by the scalar ``tree_scale`` before they are squared, which keeps them in
    range. A periodic search reads the vectors ``box`` and ``per_box``, which are 0 on an open axis.
    """

    def __init__(
        self, formula: Formula, radius: Expr, is_periodic: bool, dtype: np.dtype, sink: Selection
    ) -> None:
        self.formula = formula
        self.is_periodic = is_periodic
        self.sink = sink
        self.squared_limit = square(radius * _SCALE) + _UNDERFLOW
        self.parameters = Parameters([*formula.roots, self.squared_limit])

        matrix = ArrayType(dtype, 2)
        tree_types = KDTree(
            boxes=ArrayType(dtype, 3),
            levels=ArrayType(np.int64, 2),
            order=ArrayType(np.int64, 1),
            marks=ArrayType(np.int32, 2),
        )
        types = [matrix, matrix, INTEGER, INTEGER, *tree_types, *sink.types(dtype)]
        self._kernel = build_kernel(
            self._write, types, "tree", sink.digest, formula.digest, radius.digest, is_periodic
        )

    def __call__(
        self,
        tree: KDTree,
        param_buffer: np.ndarray,
        x: np.ndarray,
        first: int,
        sink_arguments: tuple[Argument, ...],
        max_steps: int,
    ) -> tuple[int, int]:
        """Search for the rows of ``x`` from ``first`` on, and begin none after ``max_steps``.

        Return the number of steps that were taken, and the next row.
        """
        both = self._kernel((x, param_buffer, first, max_steps) + tree + sink_arguments)
        return divmod(both, len(x) + 1)

    def _write(
        self,
        code: Code,
        x: Array,
        param_buffer: Array,
        first: Value,
        max_steps: Value,
        *tree_and_sink: Array | Value,
    ) -> Value:
        n_tree_fields = len(KDTree._fields)
        tree = KDTree._make(tree_and_sink[:n_tree_fields])
        sink = self.sink.bind(code, code.constant(0), tree_and_sink[n_tree_fields:])
        writer = _QueryWriter(self, param_buffer.data, tree, sink)

        i = code.variable(first)
        n_steps = code.variable(0)
        with code.repeat_while(lambda: (i.value < x.shape[0]) & (n_steps.value < max_steps)):
            n_steps.value = n_steps.value + writer.write(i.value, x.row(i.value))
            i.value = i.value + 1
        # A kernel returns one integer, which holds both numbers here.
        return n_steps.value * (x.shape[0] + 1) + i.value


class _QueryWriter:
    """Writes the search for one query.

    An entry's *key* is its squared gap to the query as the bits of a float32, which order as
    integers do. The last bits give way to the entry's lane, so that one minimum finds both the
    nearest entry and its place. The stack holds the keys of one node on each level.
    """

    def __init__(
        self, loop: TreeLoop, param_buffer: Pointer, tree: KDTree, sink: Selection
    ) -> None:
        self.loop = loop
        self.param_buffer = param_buffer
        self.tree = tree
        self.sink = sink
        self.code = param_buffer.code
        self.n_features = tree.boxes.shape[1]
        self.scope = scalar_scope(loop.parameters, param_buffer)
        self.keys = self.code.stack(I32, _MAX_LEVELS * FAN)

    def write(self, i: Value, query: Pointer) -> Value:
        """Write the search for row ``i``, and return its number of steps."""
        code = self.code
        n_levels = self.tree.levels.shape[0]
        level = code.variable(n_levels - 1)
        node = code.variable(0)
        n_steps = code.variable(0)
        highest_key = code.variable(self._highest_key(i))

        self._open_node(i, query, level.value, node.value)
        with code.repeat_while(lambda: level.value < n_levels):
            keys = self.keys.load(level.value * FAN, FAN)
            lowest_key = keys.folded(Value.at_most)
            self.keys[level.value * FAN] = keys.eq(lowest_key).select(_CLOSED, keys)
            lane = (lowest_key & (FAN - 1)).cast(I64)
            n_steps.value = n_steps.value + 1
            with code.branch(lowest_key > highest_key.value) as (is_done, is_near):
                with is_done:  # Go back up to the parent.
                    level.value = level.value + 1
                    node.value = node.value >> _FAN_BITS
                with is_near, code.branch(level.value.eq(0)) as (is_row, is_box):
                    with is_row:
                        self._compute_pair(i, query, node.value, lane)
                        highest_key.value = self._highest_key(i)
                    with is_box:
                        level.value = level.value - 1
                        node.value = node.value * FAN + lane
                        self._open_node(i, query, level.value, node.value)
        return n_steps.value

    def _highest_key(self, i: Value) -> Value:
        """The highest key of an entry that may hold a neighbour of row ``i``, in any lane."""
        scope = self.scope.given({BOUND: self.sink.bound(i)})
        limit = scope.evaluate(self.loop.squared_limit).cast(F32)
        limit = (limit < math.inf).select(limit, math.inf)  # A bound of NaN rules nothing out.
        return limit.bits() | (FAN - 1)

    def _open_node(self, i: Value, query: Pointer, level: Value, node: Value) -> None:
        """Measure the entries of a node, and put their keys on the stack."""
        code = self.code
        tree = self.tree
        first_nodes = tree.levels.row(level)
        low_corners = tree.boxes.row(first_nodes[LOW_CORNERS] + node)
        high_corners = tree.boxes.row(first_nodes[HIGH_CORNERS] + node)

        squared_gaps = code.variable(code.constant(0, query.element, FAN))
        with code.loop(0, self.n_features) as feature:
            low = low_corners.load(feature * FAN, FAN)
            high = high_corners.load(feature * FAN, FAN)
            gap = self._gap(query[feature], low, high, feature) * self.scope.known[_SCALE]
            gap = (gap > 0).select(gap, 0)  # A query with NaN rules nothing out.
            squared_gaps.value = gap.fma(gap, squared_gaps.value)

        lanes = code.lane_numbers(FAN)
        keys = (squared_gaps.value.cast(F32).bits() & -FAN) | lanes
        last_entry = (tree.order.shape[0] - 1) >> (level * _FAN_BITS)
        exists = lanes <= (last_entry - node * FAN).at_most(FAN).cast(I32)
        open_keys = code.variable(exists.select(keys, _CLOSED))
        with code.when(tree.marks.shape[0] > 0):
            marks = tree.marks.row(first_nodes[LOW_CORNERS] + node).load(0, FAN)
            is_wanted = marks.ne(EMPTY)
            if self.sink.skips_own_group:
                is_wanted &= marks.ne(self.sink.own_group(i))
            open_keys.value = is_wanted.select(open_keys.value, _CLOSED)
        self.keys[level * FAN] = open_keys.value

    def _gap(self, value: Value, low: Value, high: Value, feature: Value) -> Value:
        """How far a value lies outside each interval, or a negative number if it is inside."""
        gap = (low - value).at_least(value - high)
        if not self.loop.is_periodic:
            return gap
        vectors = vector_pointers(self.loop.parameters, self.param_buffer, self.n_features)
        box = vectors[vector("box")][feature]
        per_box = vectors[vector("per_box")][feature]
        from_middle = value - (low + high) * 0.5
        from_nearest_image = abs(from_middle - box * (from_middle * per_box).intrinsic("rint"))
        return (box > 0).select(from_nearest_image - (high - low) * 0.5, gap)

    def _compute_pair(self, i: Value, query: Pointer, node: Value, lane: Value) -> None:
        """Compute the distance to a reference of level 0 directly, and hand it to the sink."""
        code = self.code
        row = code.stack(query.element, MAX_FEATURES)
        j = self.tree.order.data[node * FAN + lane]
        with code.when(self.sink.needs_distance(i, j)):
            with code.loop(0, self.n_features) as feature:
                row[feature] = self.tree.boxes.row(node)[feature * FAN + lane]
            distance = outlined_pair_value(self.loop.formula, self.loop.parameters, code)
            self.sink.take(i, j, distance(self.param_buffer, self.n_features, query, row))


tree_loop = bounded_cache(TreeLoop)
