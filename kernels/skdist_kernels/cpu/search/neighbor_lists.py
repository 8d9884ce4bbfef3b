"""Code for lists of neighbours, which are ordered by distance and then by index, with NaN last."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from skdist_kernels.cpu.llvm.ir import Operand, Pointer, Value

_MOVED_AT_ONCE = 8
"""An insertion moves so many entries with one vector instruction, while its place is far."""


class Neighbor(NamedTuple):
    """One entry of a list."""

    distance: Value
    column: Value


def sorts_after(a: Neighbor, b: Neighbor) -> Value:
    """Whether a stable sort by distance puts ``a`` after ``b``."""
    a_is_nan = a.distance.ne(a.distance)
    b_is_nan = b.distance.ne(b.distance)
    is_tied = a.distance.eq(b.distance) | (a_is_nan & b_is_nan)
    return (a.distance > b.distance) | (a_is_nan & ~b_is_nan) | (is_tied & (a.column > b.column))


@dataclass(frozen=True)
class NeighborList:
    """A list in memory, whose distances and indices lie in two arrays."""

    distances: Pointer
    indices: Pointer

    def __getitem__(self, place: Operand) -> Neighbor:
        return Neighbor(distance=self.distances[place], column=self.indices[place])

    def __setitem__(self, place: Operand, entry: Neighbor) -> None:
        self.distances[place] = entry.distance
        self.indices[place] = entry.column

    def starting_at(self, place: Operand) -> NeighborList:
        return NeighborList(self.distances + place, self.indices + place)

    def insert(self, last: Value, new: Neighbor) -> None:
        """Drop the entry at ``last`` of a sorted list, and put ``new`` where it belongs."""
        code = self.distances.code
        hole = code.variable(last)

        def move_up(count: int, is_later: Callable[[Neighbor], Value]) -> None:
            """Move ``count`` entries at a time up by one, while the first of them is later."""

            def must_move() -> Value:
                return (hole.value >= count) & is_later(self[(hole.value - count).at_least(0)])

            with code.repeat_while(must_move):
                hole.value = hole.value - count
                for entries in (self.distances, self.indices):
                    entries[hole.value + 1] = entries.load(hole.value, count)

        # One comparison takes the entry nearly all the way. Only ties and NaN need the whole rule.
        with code.when(new.distance.eq(new.distance), likely=True):
            for count in (_MOVED_AT_ONCE, 1):
                move_up(count, lambda entry: ~(entry.distance <= new.distance))
        move_up(1, lambda entry: sorts_after(entry, new))
        self[hole.value] = new

    def sift_down(self, size: Value, new: Neighbor, root: Value | int = 0) -> None:
        """Drop the entry at ``root`` of a max-heap of ``size`` entries, and sift ``new`` down."""
        code = self.distances.code
        hole = code.variable(root)
        child = code.variable(2 * root + 1)
        with code.repeat_while(lambda: child.value < size):
            left = child.value
            right = (left + 1).at_most(size - 1)
            later = sorts_after(self[right], self[left]).select(right, left)
            child.value = size  # This ends the loop, unless the later child moves up.
            with code.when(sorts_after(self[later], new)):
                self[hole.value] = self[later]
                hole.value = later
                child.value = 2 * later + 1
        self[hole.value] = new
