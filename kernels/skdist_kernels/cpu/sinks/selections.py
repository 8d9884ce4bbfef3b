"""The sinks of a search, which keep each row's k nearest, or list or count those in a radius."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Mapping
from functools import cache
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np

from skdist_kernels.cpu.llvm.arguments import INTEGER, Argument, ArrayType, new_record
from skdist_kernels.cpu.llvm.ir import BOOL, I64, Pointer, Value
from skdist_kernels.cpu.search.neighbor_lists import Neighbor, NeighborList, sorts_after
from skdist_kernels.cpu.sinks.base import Sink
from skdist_kernels.cpu.sinks.rules import OTHER_GROUPS, Rule, RuleValues, SinkFilter
from skdist_kernels.lazy import bounded_cache

_TESTED_AT_ONCE = 32
"""So many stored distances are compared with a row's bound before the first branch."""
_MIN_PRIMED_RANK = 3
_MIN_PRIMED_ENTRIES = 300
"""With shorter or fewer lists, ``np.partition`` takes longer than its bound saves."""
_MASK = ArrayType(np.uint8, 1)


class NearestArguments(NamedTuple):
    """The arguments of :class:`Nearest`. The arrays of its rules follow them.

    Attributes
    ----------
    row0, column0 : the place of the block in the whole matrix.
    distances, indices : the lists, of shape (items, block rows, k).
    n_seen : about how many columns the lists have been offered. It is 0 only if they are empty.
    skip_self, allowed : as in ``SinkFilter``.
    step : how far apart the columns of the block lie in the whole matrix.
    """

    row0: Argument
    column0: Argument
    distances: Argument
    indices: Argument
    n_seen: Argument
    skip_self: Argument
    allowed: Argument
    step: Argument


class WithinArguments(NamedTuple):
    """The arguments of :class:`Within`. The arrays of its rules follow them.

    Attributes
    ----------
    row0, column0, skip_self, allowed, step : as in ``NearestArguments``.
    radius : one radius for all rows of the block, or one for each.
    n_found : one int64, which counts the hits, and goes on counting once the lists are full.
    pairs : shape (capacity, 2). It gets each hit's row and column in the matrix.
    values : shape (capacity,). It gets each hit's distance.
    """

    row0: Argument
    column0: Argument
    radius: Argument
    n_found: Argument
    pairs: Argument
    values: Argument
    skip_self: Argument
    allowed: Argument
    step: Argument


class CountingArguments(NamedTuple):
    """The arguments of :class:`Counting`. The arrays of its rules follow them.

    Attributes
    ----------
    row0, column0, radius, skip_self, allowed, step : as in ``WithinArguments``.
    counts : an int64 for each row of the block, to which its hits are added.
    """

    row0: Argument
    column0: Argument
    radius: Argument
    counts: Argument
    skip_self: Argument
    allowed: Argument
    step: Argument


Arguments = TypeVar("Arguments", NearestArguments, WithinArguments, CountingArguments)


@cache
def _record_type(fields: tuple[str, ...]) -> type:
    return namedtuple("FilteredArguments", fields)


def _extended(arguments: Arguments, more: Mapping[str, Argument]) -> Arguments:
    """The arguments followed by further named fields, since a kernel takes one flat tuple."""
    record = _record_type(arguments._fields + tuple(more))
    return cast(Arguments, record(**arguments._asdict(), **more))


class Selection(Sink, Generic[Arguments]):
    """A sink that keeps the pairs which are near enough and which a filter allows.

    ``skip_self`` and ``allowed`` are tested at run time, so that a mask compiles nothing. The
    ``rules`` are compiled in.

    Attributes
    ----------
    skips_own_group : whether no row takes a column of its own group, so that a tree can skip those.
    """

    filters = True
    _row_fields: tuple[str, ...]
    """The arguments with an entry for each row of the block, or one that serves them all."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        super().__init__(*map(repr, rules))
        self.rules = rules
        self.skips_own_group = OTHER_GROUPS in rules

    # These methods run outside any kernel.

    def types(self, dtype: np.dtype) -> Arguments:
        rule_types = {
            name: ArrayType(own_dtype, 1)
            for rule in self.rules
            for name, own_dtype in rule.arrays(dtype).items()
        }
        own_types = self._own_types(dtype)
        return _extended(own_types, rule_types) if rule_types else own_types

    def _own_types(self, dtype: np.dtype) -> Arguments:
        raise NotImplementedError

    def excludes_any(self, arguments: Arguments) -> bool:
        """Whether the filter does more than ``skip_self``, so that near columns give no bound."""
        return bool(self.rules or arguments.allowed.size)

    def count_seen(self, arguments: Arguments, n_columns: int) -> Arguments:
        """The arguments once the sink has been offered so many more columns."""
        return arguments

    def shift_columns(self, arguments: Arguments, n_columns: int) -> Arguments:
        """The arguments for the block that starts so many of this block's columns further on."""
        if not n_columns:
            return arguments
        shifted = arguments._replace(column0=arguments.column0 + n_columns * arguments.step)
        return self.count_seen(shifted, n_columns)

    def shift_rows(self, arguments: Arguments, n_rows: int) -> Arguments:
        """The arguments for the block without its first rows."""
        changes = {"row0": arguments.row0 + n_rows}
        for name in self._row_fields:
            values = getattr(arguments, name)
            changes[name] = values if len(values) == 1 else values[n_rows:]
        return arguments._replace(**changes)

    # These methods write a kernel's code.

    def bound(self, i: Value) -> Value:
        """The largest distance that row ``i`` can still take, or NaN if any will do."""
        raise NotImplementedError

    def wins_ties(self, i: Value, j: Value) -> Value:
        """Whether row ``i`` would take column ``j`` at exactly its bound."""
        return self.code.constant(1, BOOL)

    def own_group(self, i: Value) -> Value:
        """For a sink that ``skips_own_group``: the group of columns that row ``i`` never takes."""
        return self.args.query_groups.data[self.args.row0 + i]

    def column(self, j: Value) -> Value:
        """The place in the whole matrix of the block's column ``j``."""
        return self.args.column0 + j * self.args.step

    def _rule_values(self, rule: Rule, i: Value, j: Value) -> RuleValues:
        """Load what a rule reads for one pair."""
        any_dtype = np.dtype(float)
        places = dict.fromkeys(rule.query_arrays(any_dtype), self.args.row0 + i)
        places |= dict.fromkeys(rule.reference_arrays(any_dtype), self.column(j))
        return {name: getattr(self.args, name).data[place] for name, place in places.items()}

    def _raised(self, i: Value, j: Value, distance: Value) -> Value:
        """The value that a pair at this distance counts with."""
        for rule in self.rules:
            distance = rule.raised(self._rule_values(rule, i, j), distance)
        return distance

    def is_allowed(self, i: Value, j: Value) -> Value:
        """Whether the filter lets the sink take this pair at some distance."""
        args = self.args
        column = self.column(j)
        is_allowed = self.code.variable(args.skip_self.eq(0) | column.ne(args.row0 + i))
        with self.code.when(args.allowed.shape[0] > 0):
            is_allowed.value &= args.allowed.data[column].ne(0)
        for rule in self.rules:
            is_allowed.value &= rule.allows(self._rule_values(rule, i, j))
        return is_allowed.value

    def needs_distance(self, i: Value, j: Value) -> Value:
        """Whether to compute a pair that a structure has let pass. No distance may be negative.

        The pair is skipped if the sink would refuse it even at distance 0. That spares a search
        all further copies of a row, once its list is full of them.
        """
        bound = self.bound(i)
        lowest = self._raised(i, j, bound.like(0))
        could_enter = ~(lowest > bound) & (lowest.ne(bound) | self.wins_ties(i, j))
        return self.is_allowed(i, j) & could_enter

    def take(self, i: Value, j: Value, value: Value) -> None:
        with self.code.when(self.is_allowed(i, j)):
            self._offer(i, Neighbor(distance=self._raised(i, j, value), column=self.column(j)))

    def take_row(self, i: Value, values: Pointer, count: Value) -> None:
        with self.code.loop(0, count, _TESTED_AT_ONCE) as first:
            lanes = values.load_first(first, _TESTED_AT_ONCE, count - first)
            is_near = self.candidates(lanes, self.row_state(i, first))
            is_near &= self.code.first_lanes(_TESTED_AT_ONCE, count - first)
            with self.code.each_bit(is_near.as_flags()) as lane:
                self.take(i, first + lane, values[first + lane])

    def _offer(self, i: Value, new: Neighbor) -> None:
        """Keep an allowed pair, if it is near enough."""
        raise NotImplementedError


class Nearest(Selection[NearestArguments]):
    """Keeps the k nearest of each row.

    A list starts with the index ``NO_INDEX``, and with NaN or the largest distance that it may
    take. A list of up to ``MAX_SORTED`` entries stays in order. A longer one is a max-heap that
    fills from its end. Until it is full, the index at its root is ``NO_INDEX`` less the number of
    places that are taken.
    """

    NO_INDEX = int(np.iinfo(np.int64).max)
    MAX_SORTED = 128
    _row_fields = ("distances", "indices")

    def _own_types(self, dtype: np.dtype) -> NearestArguments:
        return NearestArguments(
            row0=INTEGER,
            column0=INTEGER,
            distances=ArrayType(dtype, 3),
            indices=ArrayType(np.int64, 3),
            n_seen=INTEGER,
            skip_self=INTEGER,
            allowed=_MASK,
            step=INTEGER,
        )

    def new_lists(
        self, n_rows: int, k: int, dtype: np.dtype, bound: float = np.nan
    ) -> tuple[np.ndarray, np.ndarray]:
        """The distances and the indices of empty lists, as ``clear`` leaves them."""
        distances = np.empty((n_rows, k), dtype)
        indices = np.empty((n_rows, k), np.int64)
        self.clear(distances, indices, bound)
        return distances, indices

    def clear(self, distances: np.ndarray, indices: np.ndarray, bound: float) -> None:
        """Empty some lists. They will take what is within ``bound``, or anything if that is NaN."""
        distances.fill(bound)
        indices.fill(self.NO_INDEX)

    def arguments(
        self,
        sink_filter: SinkFilter,
        distances: np.ndarray,
        indices: np.ndarray,
        row0: int = 0,
        column0: int = 0,
        n_seen: int = 0,
    ) -> NearestArguments:
        """The arguments for a block of adjacent columns."""
        skip_self = sink_filter.skip_self
        allowed = sink_filter.allowed
        step = 1
        # The fields are given by position, as keywords would slow down a lone query.
        fields = (row0, column0, distances, indices, n_seen, skip_self, allowed, step)
        arguments = new_record(NearestArguments, fields)
        return _extended(arguments, sink_filter.arrays) if self.rules else arguments

    def count_seen(self, arguments: NearestArguments, n_columns: int) -> NearestArguments:
        return arguments._replace(n_seen=arguments.n_seen + n_columns)

    def n_to_bound(self, arguments: NearestArguments) -> int:
        """How many columns hold k that a row may take, unless the filter ``excludes_any``."""
        k = arguments.distances.shape[-1]
        return k + 1 if arguments.skip_self else k

    def prime(self, values: np.ndarray, arguments: NearestArguments) -> None:
        """Take a bound from the first block, so that few pairs enter a list only to drop out."""
        if arguments.n_seen or arguments.distances.size < _MIN_PRIMED_ENTRIES:
            return
        rank = self.n_to_bound(arguments) - 1
        if _MIN_PRIMED_RANK <= rank < values.shape[-1] // 2 and not self.excludes_any(arguments):
            partitioned = np.partition(values, rank, axis=-1)
            self.set_bound(arguments, partitioned[..., rank : rank + 1])

    def set_bound(self, arguments: NearestArguments, last: np.ndarray) -> None:
        """Let empty lists take only what is as near as ``last``, which k columns will be."""
        with np.errstate(all="ignore"):
            bound = np.where(last < np.inf, np.nextafter(last, np.inf), np.nan)
        # A list keeps the bound that it has, if that is lower.
        np.fmin(arguments.distances[..., :1], bound, out=arguments.distances)

    def block_width(self, j: Value, max_width: Value) -> Value:
        # Bounds tighten between blocks, and fastest at first, so the blocks grow geometrically.
        return ((self.args.n_seen + j) // 2 + 1).at_most(max_width)

    def _last_place(self) -> Value:
        """The place of the farthest neighbour: the end of a sorted list, or the root of a heap."""
        k = self.args.distances.shape[2]
        return (k <= self.MAX_SORTED).select(k - 1, 0)

    def _list(self, i: Value) -> NeighborList:
        return NeighborList(
            distances=self.args.distances.item(self.item).row(i),
            indices=self.args.indices.item(self.item).row(i),
        )

    def bound(self, i: Value) -> Value:
        return self._list(i).distances[self._last_place()]

    def wins_ties(self, i: Value, j: Value) -> Value:
        return self.column(j) < self._list(i).indices[self._last_place()]

    def row_state(self, i: Value, j: Value) -> list[Value]:
        """The lowest distance that row ``i`` refuses from column ``j`` on."""
        bound = self.bound(i)
        bits = bound.bits()
        # The next float above a negative one has lower bits, and above a positive one higher bits.
        just_above = (bits + (bits < 0).select(bits.like(-1), 1)).view(bound.element)
        takes_ties = self.wins_ties(i, j) & bound.eq(bound)
        return [takes_ties.select(just_above, bound)]

    def candidates(self, values: Value, state: list[Value]) -> Value:
        [refused] = state
        return ~(values >= refused)

    def _offer(self, i: Value, new: Neighbor) -> None:
        code = self.code
        neighbors = self._list(i)
        last = self._last_place()
        k = self.args.distances.shape[2]
        with (
            code.when(sorts_after(neighbors[last], new)),
            code.branch(k <= self.MAX_SORTED) as (is_sorted, is_heap),
        ):
            with is_sorted:
                neighbors.insert(last, new)
            with is_heap:
                # Built from the leaves up, a heap takes a step or two an entry, and not log k.
                n_taken = self.NO_INDEX - neighbors.indices[0]
                root = (n_taken >= k).select(0, k - 1 - n_taken)
                # This counts the new entry. If the heap is full, the root is overwritten anyway.
                neighbors.indices[0] = neighbors.indices[0] - 1
                neighbors.sift_down(k, new, root)


class _InRadius(Selection[Arguments]):
    """A sink for the pairs within their row's radius, which are its *hits*."""

    def bound(self, i: Value) -> Value:
        return self.args.radius.item(i).data[0]

    def row_state(self, i: Value, j: Value) -> list[Value]:
        return [self.bound(i)]

    def candidates(self, values: Value, state: list[Value]) -> Value:
        [radius] = state
        return values <= radius


class Within(_InRadius[WithinArguments]):
    """Lists the hits, in the order in which they come."""

    _row_fields = ("radius",)

    def _own_types(self, dtype: np.dtype) -> WithinArguments:
        return WithinArguments(
            row0=INTEGER,
            column0=INTEGER,
            radius=ArrayType(dtype, 1),
            n_found=ArrayType(np.int64, 1),
            pairs=ArrayType(np.int64, 2),
            values=ArrayType(dtype, 1),
            skip_self=INTEGER,
            allowed=_MASK,
            step=INTEGER,
        )

    def new_lists(self, capacity: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Room for the pairs and the values of so many hits."""
        return np.empty((capacity, 2), np.int64), np.empty(capacity, dtype)

    def arguments(
        self,
        sink_filter: SinkFilter,
        radius: np.ndarray,
        pairs: np.ndarray,
        values: np.ndarray,
        row0: int = 0,
        column0: int = 0,
    ) -> WithinArguments:
        """The arguments for a block of adjacent columns, with a new count of the hits."""
        arguments = WithinArguments(
            row0=row0,
            column0=column0,
            radius=radius,
            n_found=np.zeros(1, np.int64),
            pairs=pairs,
            values=values,
            skip_self=sink_filter.skip_self,
            allowed=sink_filter.allowed,
            step=1,
        )
        return _extended(arguments, sink_filter.arrays) if self.rules else arguments

    def _offer(self, i: Value, new: Neighbor) -> None:
        args = self.args
        with self.code.when(new.distance <= self.bound(i)):
            place = args.n_found.data[0]
            args.n_found.data[0] = place + 1
            with self.code.when(place < args.values.shape[0]):
                pair = args.pairs.row(place)
                pair[0] = args.row0 + i
                pair[1] = new.column
                args.values.data[place] = new.distance


class Counting(_InRadius[CountingArguments]):
    """Counts the hits of each row."""

    _row_fields = ("radius", "counts")

    def _own_types(self, dtype: np.dtype) -> CountingArguments:
        return CountingArguments(
            row0=INTEGER,
            column0=INTEGER,
            radius=ArrayType(dtype, 1),
            counts=ArrayType(np.int64, 1),
            skip_self=INTEGER,
            allowed=_MASK,
            step=INTEGER,
        )

    def arguments(
        self,
        sink_filter: SinkFilter,
        radius: np.ndarray,
        counts: np.ndarray,
        row0: int = 0,
        column0: int = 0,
    ) -> CountingArguments:
        """The arguments for a block of adjacent columns."""
        arguments = CountingArguments(
            row0=row0,
            column0=column0,
            radius=radius,
            counts=counts,
            skip_self=sink_filter.skip_self,
            allowed=sink_filter.allowed,
            step=1,
        )
        return _extended(arguments, sink_filter.arrays) if self.rules else arguments

    def _offer(self, i: Value, new: Neighbor) -> None:
        counts = self.args.counts.data
        counts[i] = counts[i] + (new.distance <= self.bound(i)).cast(I64)


nearest_sink = bounded_cache(Nearest)
counting_sink = bounded_cache(Counting)
within_sink = bounded_cache(Within)
NEAREST = nearest_sink(())
