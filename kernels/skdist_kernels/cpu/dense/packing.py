"""Copy rows into the panels that the micro-kernel reads.

A panel holds ``width`` rows. It is an array [position, channel, row], with the features in the
order of their runs. The last panel repeats the last row, so the micro-kernel meets no edge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

from skdist_kernels.cpu.dense import order
from skdist_kernels.cpu.dense.along_rows import AlongRows, row_leaf, scalar_scope
from skdist_kernels.cpu.llvm.arguments import Argument
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, I32, Code, Pointer, Value, size_of
from skdist_kernels.cpu.llvm.transpose import features_at_once, transposed
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Parameters

Count = TypeVar("Count", int, Value)
"""A number in Python or in a kernel. Both work out the layout of the scratch, by the same code."""


def round_up(count: Count, multiple: int) -> Count:
    return (count + (multiple - 1)) // multiple * multiple


class Features(NamedTuple):
    """The features of the rows being packed, and the parameters that go with them.

    Attributes
    ----------
    n_features : the number of features.
    interleaved : how many of them are interleaved, as ``order`` describes.
    param_buffer : the parameters, with the vectors in the order of the features.
    packed_vectors : the vectors again, as an array [position, parameter].
    """

    n_features: Value
    interleaved: Value
    param_buffer: Pointer
    packed_vectors: Pointer

    def vectors_at(self, parameters: Parameters, position: Value) -> dict[Expr, Value]:
        """Load the value of each vector parameter at one position."""
        first = self.packed_vectors + position * len(parameters.vectors)
        return {node: first[index] for index, node in enumerate(parameters.vectors)}

    def pack_vectors(self, parameters: Parameters) -> None:
        """Fill ``packed_vectors``."""
        n_vectors = len(parameters.vectors)
        source = self.param_buffer + len(parameters.scalars)

        def copy(feature: Value, position: Value) -> None:
            for index in range(n_vectors):
                value = source[self.n_features * index + feature]
                self.packed_vectors[position * n_vectors + index] = value

        with order.each_interleaved(self.interleaved, 1) as place:
            copy(place.feature, place.position)
        with source.code.loop(self.interleaved, self.n_features) as feature:
            copy(feature, feature)


class Rows(NamedTuple):
    """The rows being packed: the first, the bytes from one to the next, and their number."""

    start: Pointer
    row_bytes: Value
    n_rows: Value

    def at(self, index: Value) -> Pointer:
        """Return a row. An index past the end gives the last one."""
        return self.start.advance(index.at_most(self.n_rows - 1) * self.row_bytes)

    @contextmanager
    def each_group(self, size: int, multiple: int) -> Iterator[tuple[Value, list[Pointer]]]:
        """Write a loop over ``size`` rows at a time, which goes on up to a ``multiple``.

        It gives the index of a group's first row, and its rows as :meth:`at` would.
        """
        code = self.start.code
        last = self.n_rows - 1
        group_offset = code.variable(0)
        row_offsets = [code.variable(self.row_bytes * row) for row in range(size)]
        with code.loop(0, round_up(self.n_rows, multiple), size) as first:
            # Clamping every index would take longer than copying a narrow row.
            with code.when(first + size > self.n_rows, likely=False):
                group_offset.value = first.at_most(last) * self.row_bytes
                for row, offset in enumerate(row_offsets):
                    offset.value = (last - first).at_least(0).at_most(row) * self.row_bytes
            group = self.start.advance(group_offset.value)
            yield first, [group.advance(offset.value) for offset in row_offsets]
            group_offset.value = group_offset.value + self.row_bytes * size


def outline(write: Callable[..., None], rows: Rows, features: Features, *targets: Pointer) -> None:
    """Call ``write(rows, features, *targets)`` as a function of its own."""

    def body(code: Code, *fields: Argument) -> None:
        # A function takes flat arguments, from which the records are made again.
        remaining = iter(fields)
        own_rows = Rows._make(next(remaining) for _ in Rows._fields)
        own_features = Features._make(next(remaining) for _ in Features._fields)
        write(own_rows, own_features, *remaining)

    call = rows.start.code.function(body)
    call(*rows, *features, *targets)


@dataclass(frozen=True)
class Packer:
    """Packs the rows of one side into panels, and computes their totals.

    Attributes
    ----------
    side : "x" or "y".
    width : the rows in a panel.
    lanes, itemsize : the features that fill a register, and the bytes of one.
    channels : what a panel holds for each feature of a row.
    totals : the numbers that depend on a row alone, which a channel may read. They go to an array
        [panel, total, row], in slots of the arithmetic's type.
    parameters : those of the formula.
    """

    side: str
    width: int
    lanes: int
    itemsize: int
    channels: list[Expr]
    totals: list[Expr]
    parameters: Parameters
    n_spare: ClassVar[int] = 0
    """The panels past the last one that :meth:`pack` writes to."""

    @property
    def stride(self) -> int:
        """The elements from one position of a panel to the next."""
        return self.width * max(len(self.channels), 1)

    def positions(self, n_features: Count) -> Count:
        """Return the length of a panel."""
        return n_features

    def row_bytes(self, n_features: Count) -> Count:
        """Return the part of a panel's size that is due to one row."""
        position_bytes = max(len(self.channels), 1) * self.itemsize
        return self.positions(n_features) * position_bytes

    def panel(self, panels: Pointer, first_row: Value, n_features: Value) -> Pointer:
        """Return the panel that starts with ``first_row``."""
        return panels.advance(first_row * self.row_bytes(n_features))

    def totals_at(self, totals: Pointer, first_row: Value) -> dict[Expr, Pointer]:
        """Return where each total is, for the rows of the panel that starts with ``first_row``."""
        first = totals + first_row * len(self.totals)
        places = {}
        for index, node in enumerate(self.totals):
            element = I32 if node.kind == "word" else totals.element
            places[node] = (first + index * self.width).view(element)
        return places

    def pack(self, rows: Rows, features: Features, panels: Pointer, totals: Pointer) -> None:
        """Copy ``rows`` into ``panels``. The ``totals`` that the channels read must be there."""
        outline(self._write_packing, rows, features, panels, totals)

    def add_up(self, rows: Rows, features: Features, totals: Pointer) -> None:
        """Compute the totals of ``rows``."""
        if self.totals:
            outline(self._write_totals, rows, features, totals)

    def _write_packing(
        self, rows: Rows, features: Features, panels: Pointer, totals: Pointer
    ) -> None:
        code = panels.code
        group_size = self.width if self.width % self.lanes else self.lanes

        def place_of(row: Value) -> Pointer:
            lane = row % self.width
            return self.panel(panels, row - lane, features.n_features) + lane

        # A choice inside the loop would leave a narrow row more set-up than copying.
        with code.branch(features.n_features < features_at_once(panels)) as (is_narrow, is_wide):
            with is_narrow, rows.each_group(group_size, self.width) as (first, group):
                self._copy_singly(group, features, place_of(first))
            with is_wide, rows.each_group(group_size, self.width) as (first, group):
                next_group = group[0].advance(rows.row_bytes * group_size)
                self._copy_transposed(group, next_group, features, place_of(first))

        has_computed_channels = any(node.args for node in self.channels)
        if has_computed_channels:
            with code.loop(0, rows.n_rows, self.width) as first:
                panel = self.panel(panels, first, features.n_features)
                self._write_channels(panel, features, self.totals_at(totals, first))

    def _write_totals(self, rows: Rows, features: Features, totals: Pointer) -> None:
        code = totals.code
        with code.loop(0, rows.n_rows, self.width) as first, code.loop(0, self.width) as lane:
            along = self._along(rows.at(first + lane), features)
            along.reduce(self.totals)
            for node, places in self.totals_at(totals, first).items():
                places[lane] = along.evaluate(node)

    def _along(self, row: Pointer, features: Features) -> AlongRows:
        """Start on the expressions of one row of this side."""
        rows = {self.side: row}
        return AlongRows.of(self.parameters, features.param_buffer, features.n_features, **rows)

    def _copy_transposed(
        self, rows: list[Pointer], next_group: Pointer, features: Features, panel: Pointer
    ) -> None:
        """Copy a group of rows a few features at a time, and prefetch the next group meanwhile."""
        code = panel.code
        at_once = features_at_once(panel)
        n_copied = len(rows) * at_once
        n_prefetched = code.variable(0)

        def copy(place: order.Place) -> None:
            # So many short streams defeat the CPU's own prefetcher.
            for offset in range(0, n_copied, CACHE_LINE // size_of(panel.element)):
                (next_group + (n_prefetched.value + offset)).prefetch()
            n_prefetched.value = n_prefetched.value + n_copied
            for index, vector in enumerate(transposed(rows, place.feature)):
                panel[(place.position + place.spacing * index) * self.stride] = vector

        # The last few overlap earlier places, which the interleaved ones then overwrite.
        with code.loop(features.interleaved, features.n_features, at_once) as start:
            feature = start.at_most(features.n_features - at_once)
            copy(order.Place(feature=feature, position=feature, spacing=1))
        with order.each_interleaved(features.interleaved, at_once) as place:
            copy(place)

    def _copy_singly(self, rows: list[Pointer], features: Features, panel: Pointer) -> None:
        with panel.code.loop(0, features.n_features) as feature:
            for lane, row in enumerate(rows):
                panel[feature * self.stride + lane] = row[feature]

    def _write_channels(
        self, panel: Pointer, features: Features, totals: dict[Expr, Pointer]
    ) -> None:
        """Replace a panel's plain features, which are in its first channel, by all channels."""
        known = {node: places.load(0, self.width) for node, places in totals.items()}
        of_rows = scalar_scope(self.parameters, features.param_buffer).given(known)
        with panel.code.loop(0, features.n_features) as position:
            slot = panel + position * self.stride
            plain = {row_leaf(self.side, panel): slot.load(0, self.width)}
            scope = of_rows.given(plain | features.vectors_at(self.parameters, position))
            for index, node in enumerate(self.channels):
                slot[index * self.width] = scope.evaluate(node)
