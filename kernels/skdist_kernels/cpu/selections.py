"""The sinks of a search, which keep the k nearest of each row or those within a radius."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from skdist_kernels.cpu.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.ir import Pointer, Value
from skdist_kernels.cpu.sinks import Sink

_TESTED_AT_ONCE, _MOVED_AT_ONCE = 32, 8
_MIN_TO_BOUND, _MIN_KEPT = 3, 100  # Below these, finding a bound takes longer than it saves.


class Selection(Sink):
    """Keeps the pairs that are near enough. Its argument ``skip_self`` leaves out (i, i)."""

    filters = True

    def bound(self, i: Value) -> Value:
        """The distance that row ``i`` has to beat just now; NaN if any will do."""
        raise NotImplementedError

    def may_take(self, values: Value, bound: Value) -> Value:
        raise NotImplementedError

    def row_state(self, i: Value, limit_for: Callable[[Value], Value] | None) -> list[Value]:
        bound = self.bound(i)
        if limit_for is None:
            return [bound]
        # A prefilter's margin would pass all the duplicates that tie at 0.
        return [self.may_take(bound.like(0), bound).select(limit_for(bound), 0)]

    def candidates(self, values: Value, state: list[Value]) -> Value:
        return self.may_take(values, *state)

    def take(self, i: Value, j: Value, value: Value) -> None:
        column = self.args.column0 + j
        with self.code.when(self.args.skip_self.eq(0) | column.ne(self.args.row0 + i)):
            self._offer(i, column, value)

    def take_row(self, i: Value, values: Pointer, count: Value) -> None:
        with self.code.loop(0, count, _TESTED_AT_ONCE) as left:
            lanes = values.load_first(left, _TESTED_AT_ONCE, count - left)
            near = self.may_take(lanes, self.bound(i))
            near &= self.code.first_lanes(_TESTED_AT_ONCE, count - left)
            with self.code.each_bit(near.as_flags()) as lane:
                self.take(i, left + lane, values[left + lane])

    def _offer(self, i: Value, column: Value, value: Value) -> None:
        raise NotImplementedError


def _sorts_after(a: tuple[Value, Value], b: tuple[Value, Value]) -> Value:
    """Compare (distance, index) as a stable sort does, with NaN last."""
    a_nan, b_nan = a[0].ne(a[0]), b[0].ne(b[0])
    tied = a[0].eq(b[0]) | (a_nan & b_nan)
    return (a[0] > b[0]) | (a_nan & ~b_nan) | (tied & (a[1] > b[1]))


class NearestArguments(NamedTuple):
    """Both arrays have shape (block rows, k). A row meets its columns in order, from ``first``."""

    row0: Any
    column0: Any
    distances: Any
    indices: Any
    first: Any
    skip_self: Any


class Nearest(Selection):
    """Keeps the k nearest of each row.

    The lists start as ``NO_INDEX`` and NaN, or any distance that k columns will beat. A list of up
    to ``MAX_SORTED`` stays in order. A longer one is a max-heap that fills from its end, while the
    index at its root counts the free places.
    """

    NO_INDEX = np.iinfo(np.int64).max
    MAX_SORTED = 128

    def types(self, dtype: np.dtype) -> NearestArguments:
        lists = ArrayType(dtype, 2), ArrayType(np.int64, 2)
        return NearestArguments(INTEGER, INTEGER, *lists, INTEGER, INTEGER)

    def new_lists(self, n_rows: int, k: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        distances, indices = np.empty((n_rows, k), dtype), np.empty((n_rows, k), np.int64)
        distances.fill(np.nan)
        indices.fill(self.NO_INDEX)
        return distances, indices

    def prime(self, values: np.ndarray, arguments: NearestArguments) -> None:
        """Take a bound from the first block, so that few pairs enter a list only to drop out."""
        distances = arguments.distances
        rank = distances.shape[1] - 1 + arguments.skip_self
        is_faster = _MIN_TO_BOUND <= rank < values.shape[1] // 2 and distances.size >= _MIN_KEPT
        if is_faster and arguments.column0 == arguments.first:
            last = np.partition(values, rank, axis=1)[:, rank : rank + 1]
            with np.errstate(all="ignore"):
                distances[:] = np.where(last < np.inf, np.nextafter(last, np.inf), np.nan)

    def block_width(self, j: Value, max_width: Value) -> Value:
        # Bounds tighten between blocks, and fastest at first, so the blocks grow geometrically.
        return ((self.args.column0 + j - self.args.first) // 2 + 1).at_most(max_width)

    def _last(self) -> Value:
        """The place of the last neighbour."""
        k = self.args.distances.shape[1]
        return (k <= self.MAX_SORTED).select(k - 1, 0)

    def bound(self, i: Value) -> Value:
        return self.args.distances.row(i)[self._last()]

    def may_take(self, values: Value, bound: Value) -> Value:
        return ~(values >= bound)  # A tie loses to the lower index, which came first.

    def _offer(self, i: Value, column: Value, value: Value) -> None:
        distances, indices = self.args.distances.row(i), self.args.indices.row(i)
        code, last, k = self.code, self._last(), self.args.distances.shape[1]
        with (
            code.when(_sorts_after((distances[last], indices[last]), (value, column))),
            code.branch(k <= self.MAX_SORTED) as (is_sorted, is_heap),
        ):
            with is_sorted:
                insert(distances, indices, last, (value, column))
            with is_heap:
                # Built from the leaves up, a heap takes a step or two an entry, and not log k.
                is_full = indices[0] <= self.NO_INDEX - k
                root = is_full.select(0, k - 1 - (self.NO_INDEX - indices[0]))
                indices[0] = indices[0] - 1
                sift_down(distances, indices, k, (value, column), root)


def insert(distances: Pointer, indices: Pointer, last: Value, new: tuple[Value, Value]) -> None:
    """Drop the entry at ``last`` of a sorted row, and put ``new`` in its place in the order."""
    code, hole = distances.code, distances.code.variable(last)

    def before_hole(count: int) -> tuple[Value, Value]:
        place = (hole.value - count).at_least(0)
        return distances[place], indices[place]

    def make_way(count: int, is_later: Callable[[tuple[Value, Value]], Value]) -> None:
        with code.repeat_while(lambda: (hole.value >= count) & is_later(before_hole(count))):
            hole.value = hole.value - count
            for entries in (distances, indices):
                entries[hole.value + 1] = entries.load(hole.value, count)

    # One comparison takes it nearly all the way, and only ties and NaN need the whole rule.
    with code.when(new[0].eq(new[0]), likely=True):
        for count in (_MOVED_AT_ONCE, 1):
            make_way(count, lambda entry: ~(entry[0] <= new[0]))
    make_way(1, lambda entry: _sorts_after(entry, new))
    distances[hole.value], indices[hole.value] = new


def sift_down(
    distances: Pointer,
    indices: Pointer,
    size: Value,
    new: tuple[Value, Value],
    root: Value | int = 0,
) -> None:
    """Drop the entry at ``root`` of a heap of ``size`` entries, and sift ``new`` down."""
    code = distances.code
    hole, child = code.variable(root), code.variable(2 * root + 1)

    def entry(index: Value) -> tuple[Value, Value]:
        return distances[index], indices[index]

    with code.repeat_while(lambda: child.value < size):
        left = child.value
        right = (left + 1).at_most(size - 1)
        later = _sorts_after(entry(right), entry(left)).select(right, left)
        child.value = size
        with code.when(_sorts_after(entry(later), new)):
            distances[hole.value], indices[hole.value] = entry(later)
            hole.value, child.value = later, 2 * later + 1
    distances[hole.value], indices[hole.value] = new


class WithinArguments(NamedTuple):
    """``radius`` and ``n_found`` have one element. The count goes on once the lists are full.

    ``pairs`` has shape (capacity, 2), and gets the row in the block and the column in the matrix.
    """

    row0: Any
    column0: Any
    radius: Any
    n_found: Any
    pairs: Any
    values: Any
    skip_self: Any


class Within(Selection):
    """Lists the pairs within a radius."""

    def types(self, dtype: np.dtype) -> WithinArguments:
        reals, counts, pairs = ArrayType(dtype, 1), ArrayType(np.int64, 1), ArrayType(np.int64, 2)
        return WithinArguments(INTEGER, INTEGER, reals, counts, pairs, reals, INTEGER)

    def bound(self, i: Value) -> Value:
        return self.args.radius.data[0]

    def may_take(self, values: Value, bound: Value) -> Value:
        return values <= bound

    def _offer(self, i: Value, column: Value, value: Value) -> None:
        n_found, pairs, values = self.args.n_found.data, self.args.pairs, self.args.values
        with self.code.when(value <= self.bound(i)):
            slot = n_found[0]
            n_found[0] = slot + 1
            with self.code.when(slot < values.shape[0]):
                pairs.row(slot)[0], pairs.row(slot)[1], values.data[slot] = i, column, value


NEAREST, WITHIN = Nearest(), Within()
