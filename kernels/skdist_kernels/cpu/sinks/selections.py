"""The sinks of a search, which keep the k nearest of each row or those within a radius."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, ArrayType
from skdist_kernels.cpu.llvm.ir import BOOL, Pointer, Value
from skdist_kernels.cpu.sinks.base import Sink
from skdist_kernels.expression import scalar

_TESTED_AT_ONCE, _MOVED_AT_ONCE = 32, 8
_MIN_TO_BOUND, _MIN_KEPT = 3, 100  # Below these, finding a bound takes longer than it saves.
_SHARED_TYPES = INTEGER, ArrayType(np.uint8, 1), INTEGER
ALL_COLUMNS = np.empty(0, bool)
ZOOM = scalar("zoom")
"""The factor from the units of prepared rows to those of a structure that bounds distances."""


class Selection(Sink):
    """Keeps the pairs that are near enough.

    Its arguments end in three that all selections share. ``skip_self`` leaves out the pairs (i, i).
    ``allowed``, unless it is empty, has a bool for each column of the whole matrix. The columns of
    the block are ``step`` apart in that matrix.
    """

    filters, has_groups = True, False

    def bound(self, i: Value) -> Value:
        """The largest distance that row ``i`` can still take, or NaN if any will do."""
        raise NotImplementedError

    def wins_ties(self, i: Value, j: Value) -> Value:
        """Whether row ``i`` would take column ``j`` at exactly its bound."""
        return self.code.constant(1, BOOL)

    def own_group(self, i: Value) -> Value:
        """For a sink that ``has_groups``: the group of columns that row ``i`` never takes."""
        raise NotImplementedError

    def column(self, j: Value) -> Value:
        return self.args.column0 + j * self.args.step

    def is_eligible(self, i: Value, j: Value) -> Value:
        """Whether the sink could take this pair at some distance."""
        args, column = self.args, self.column(j)
        is_eligible = self.code.variable(args.skip_self.eq(0) | column.ne(args.row0 + i))
        with self.code.when(args.allowed.shape[0] > 0):
            is_eligible.value &= args.allowed.data[column].ne(0)
        return is_eligible.value

    def needs_distance(self, i: Value, j: Value) -> Value:
        """Whether to compute a pair that a bound let pass. No distance may be negative."""
        return self.is_eligible(i, j) & (self.bound(i).ne(0) | self.wins_ties(i, j))

    def take(self, i: Value, j: Value, value: Value) -> None:
        with self.code.when(self.is_eligible(i, j)):
            self._offer(i, self.column(j), value)

    def take_row(self, i: Value, values: Pointer, count: Value) -> None:
        with self.code.loop(0, count, _TESTED_AT_ONCE) as left:
            lanes = values.load_first(left, _TESTED_AT_ONCE, count - left)
            near = self.candidates(lanes, self.row_state(i, left))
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
    """The lists have shape (items, block rows, k), and have met ``n_met`` columns before."""

    row0: Any
    column0: Any
    distances: Any
    indices: Any
    n_met: Any
    skip_self: Any
    allowed: Any = ALL_COLUMNS
    step: Any = 1


class Nearest(Selection):
    """Keeps the k nearest of each row.

    The lists start as ``NO_INDEX`` and NaN, or any distance that k columns will beat. A list of up
    to ``MAX_SORTED`` stays in order. A longer one is a max-heap that fills from its end, while the
    index at its root counts the free places.
    """

    NO_INDEX = np.iinfo(np.int64).max
    MAX_SORTED = 128

    def types(self, dtype: np.dtype) -> NearestArguments:
        lists = ArrayType(dtype, 3), ArrayType(np.int64, 3)
        return NearestArguments(INTEGER, INTEGER, *lists, INTEGER, *_SHARED_TYPES)

    def new_lists(self, n_rows: int, k: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        distances, indices = np.empty((n_rows, k), dtype), np.empty((n_rows, k), np.int64)
        distances.fill(np.nan)
        indices.fill(self.NO_INDEX)
        return distances, indices

    def prime(self, values: np.ndarray, arguments: NearestArguments) -> None:
        """Take a bound from the first block, so that few pairs enter a list only to drop out."""
        distances = arguments.distances
        rank = distances.shape[-1] - 1 + arguments.skip_self
        is_faster = _MIN_TO_BOUND <= rank < values.shape[-1] // 2 and distances.size >= _MIN_KEPT
        if is_faster and not (arguments.n_met or arguments.allowed.size):
            self.set_bound(arguments, np.partition(values, rank, axis=-1)[..., rank : rank + 1])

    def set_bound(self, arguments: NearestArguments, last: np.ndarray) -> None:
        """Let empty lists take only what is as near as ``last``, which k columns will be."""
        with np.errstate(all="ignore"):
            arguments.distances[:] = np.where(last < np.inf, np.nextafter(last, np.inf), np.nan)

    def block_width(self, j: Value, max_width: Value) -> Value:
        # Bounds tighten between blocks, and fastest at first, so the blocks grow geometrically.
        return ((self.args.n_met + j) // 2 + 1).at_most(max_width)

    def _last(self) -> Value:
        """The place of the last neighbour."""
        k = self.args.distances.shape[2]
        return (k <= self.MAX_SORTED).select(k - 1, 0)

    def _lists(self, i: Value) -> tuple[Pointer, Pointer]:
        distances, indices = self.args.distances, self.args.indices
        return distances.item(self.item).row(i), indices.item(self.item).row(i)

    def bound(self, i: Value) -> Value:
        return self._lists(i)[0][self._last()]

    def wins_ties(self, i: Value, j: Value) -> Value:
        return self.column(j) < self._lists(i)[1][self._last()]

    def row_state(self, i: Value, j: Value) -> list[Value]:
        bound = self.bound(i)
        bits = bound.bits()
        just_above = (bits + (bits < 0).select(bits.like(-1), 1)).view(bound.element)
        return [(self.wins_ties(i, j) & bound.eq(bound)).select(just_above, bound)]

    def candidates(self, values: Value, state: list[Value]) -> Value:
        return ~(values >= state[0])

    def _offer(self, i: Value, column: Value, value: Value) -> None:
        distances, indices = self._lists(i)
        code, last, k = self.code, self._last(), self.args.distances.shape[2]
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


class OutsideArguments(NamedTuple):
    """Those of ``Nearest``, but that row i stands for the column ``queries[row0 + i]``.

    ``groups`` and ``floors`` have a value for each column of the whole matrix.
    """

    row0: Any
    column0: Any
    distances: Any
    indices: Any
    n_met: Any
    queries: Any
    groups: Any
    floors: Any
    skip_self: Any = 0
    allowed: Any = ALL_COLUMNS
    step: Any = 1


class NearestOutside(Nearest):
    """Keeps the nearest columns of other groups, with a distance raised to the floors of its ends.

    That never lowers a distance, so whatever rules a pair out by its distance still holds.
    """

    has_groups = True

    def types(self, dtype: np.dtype) -> Any:
        own = ArrayType(np.int64, 1), ArrayType(np.int32, 1), ArrayType(dtype, 1)
        return OutsideArguments(*super().types(dtype)[:5], *own, *_SHARED_TYPES)

    def prime(self, values: np.ndarray, arguments: Any) -> None:
        """The nearest columns of a block give no bound, as they may be in the row's own group."""

    def _query(self, i: Value) -> Value:
        return self.args.queries.data[self.args.row0 + i]

    def _floor(self, i: Value, column: Value) -> Value:
        floors = self.args.floors.data
        return floors[self._query(i)].at_least(floors[column])

    def own_group(self, i: Value) -> Value:
        return self.args.groups.data[self._query(i)]

    def is_eligible(self, i: Value, j: Value) -> Value:
        return self.args.groups.data[self.column(j)].ne(self.own_group(i))

    def needs_distance(self, i: Value, j: Value) -> Value:
        is_needed = self.code.variable(self.is_eligible(i, j))
        with self.code.when(is_needed.value):
            column, last = self.column(j), self._last()
            distances, indices = self._lists(i)
            lowest = self._floor(i, column).at_least(0), column
            is_needed.value = _sorts_after((distances[last], indices[last]), lowest)
        return is_needed.value

    def _offer(self, i: Value, column: Value, value: Value) -> None:
        super()._offer(i, column, value.at_least(self._floor(i, column)))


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
    """``radius`` has one element, or one for each row. ``n_found`` goes on once the lists are full.

    ``pairs`` has shape (capacity, 2), and gets the row in the block and the column in the matrix.
    """

    row0: Any
    column0: Any
    radius: Any
    n_found: Any
    pairs: Any
    values: Any
    skip_self: Any
    allowed: Any = ALL_COLUMNS
    step: Any = 1


class Within(Selection):
    """Lists the pairs within a radius."""

    def types(self, dtype: np.dtype) -> WithinArguments:
        reals, counts, pairs = ArrayType(dtype, 1), ArrayType(np.int64, 1), ArrayType(np.int64, 2)
        return WithinArguments(INTEGER, INTEGER, reals, counts, pairs, reals, *_SHARED_TYPES)

    def new_lists(self, capacity: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        return np.empty((capacity, 2), np.int64), np.empty(capacity, dtype)

    def counting(self, radius: np.ndarray) -> WithinArguments:
        """The arguments for a search that keeps nothing."""
        lists = self.new_lists(0, radius.dtype)
        return WithinArguments(0, 0, radius, np.zeros(1, np.int64), *lists, 0)

    def bound(self, i: Value) -> Value:
        return self.args.radius.item(i).data[0]

    def row_state(self, i: Value, j: Value) -> list[Value]:
        return [self.bound(i)]

    def candidates(self, values: Value, state: list[Value]) -> Value:
        return values <= state[0]

    def _offer(self, i: Value, column: Value, value: Value) -> None:
        n_found, pairs, values = self.args.n_found.data, self.args.pairs, self.args.values
        with self.code.when(value <= self.bound(i)):
            slot = n_found[0]
            n_found[0] = slot + 1
            with self.code.when(slot < values.shape[0]):
                pairs.row(slot)[0], pairs.row(slot)[1], values.data[slot] = i, column, value


NEAREST, NEAREST_OUTSIDE, WITHIN = Nearest(), NearestOutside(), Within()
