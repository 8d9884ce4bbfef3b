"""Copy rows into the panels that the micro-kernel reads.

A panel holds ``width`` rows. It is an array [position, channel, row], with the features in the
order of their runs. The last panel repeats the last row, so the micro-kernel meets no edge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from skdist_kernels.cpu.dense import order
from skdist_kernels.cpu.dense.along_rows import AlongRows, row_leaf, scalar_scope
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, I32, Code, Pointer, Value, size_of
from skdist_kernels.cpu.llvm.transpose import features_at_once, transposed
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Parameters


def round_up(count: Any, multiple: int) -> Any:
    return (count + (multiple - 1)) // multiple * multiple


@dataclass(frozen=True)
class Features:
    """The features of the rows being packed, and the parameters that go with them."""

    count: Value
    interleaved: Value
    param_buffer: Pointer
    packed_vectors: Pointer
    """The vector parameters as an array [position, parameter]."""

    def vectors_at(self, parameters: Parameters, position: Value) -> dict[Expr, Value]:
        first = self.packed_vectors + position * len(parameters.vectors)
        return {node: first[index] for index, node in enumerate(parameters.vectors)}

    def pack_vectors(self, parameters: Parameters) -> None:
        n_vectors, source = len(parameters.vectors), self.param_buffer + len(parameters.scalars)

        def copy(feature: Value, position: Value) -> None:
            for index in range(n_vectors):
                value = source[self.count * index + feature]
                self.packed_vectors[position * n_vectors + index] = value

        with order.each_interleaved(self.interleaved, 1) as (feature, position, _):
            copy(feature, position)
        with source.code.loop(self.interleaved, self.count) as feature:
            copy(feature, feature)


@dataclass(frozen=True)
class Rows:
    """The rows being packed. An index past the end gives the last one."""

    start: Pointer
    row_bytes: Value
    count: Value

    def __getitem__(self, index: Value) -> Pointer:
        return self.start.advance(index.at_most(self.count - 1) * self.row_bytes)

    @contextmanager
    def each_group(self, size: int, multiple: int) -> Iterator[tuple[Value, list[Pointer]]]:
        """Loop over ``size`` rows at a time, up to a ``multiple``, with the index of the first."""
        code, last = self.start.code, self.count - 1
        start = code.variable(0)
        offsets = [code.variable(self.row_bytes * row) for row in range(size)]
        with code.loop(0, round_up(self.count, multiple), size) as first:
            # Clamping every index would take longer than copying a narrow row.
            with code.when(first + size > self.count, likely=False):
                start.value = first.at_most(last) * self.row_bytes
                for row, offset in enumerate(offsets):
                    offset.value = (last - first).at_least(0).at_most(row) * self.row_bytes
            yield first, [self.start.advance(start.value).advance(each.value) for each in offsets]
            start.value = start.value + self.row_bytes * size


def outline(write: Callable[..., None], rows: Rows, features: Features, *targets: Pointer) -> None:
    """Call ``write(code, rows, features, *targets)`` as a function of its own."""

    def body(code: Code, *fields: Any) -> None:
        write(code, Rows(*fields[:3]), Features(*fields[3:7]), *fields[7:])

    rows.start.code.function(body)(*vars(rows).values(), *vars(features).values(), *targets)


@dataclass(frozen=True)
class Packer:
    """Packs one side. Its totals go to an array [panel, total, row], in slots of the real type.

    A total is any number that depends on the row alone, and a channel may read one.
    """

    side: str
    width: int
    lanes: int
    itemsize: int
    channels: list[Expr]
    totals: list[Expr]
    parameters: Parameters
    n_spare: ClassVar[int] = 0
    """Panels past the last one that :meth:`pack` writes to."""

    @property
    def stride(self) -> int:
        """Elements from one position of a panel to the next."""
        return self.width * max(len(self.channels), 1)

    def positions(self, n_features: Any) -> Any:
        return n_features

    def row_bytes(self, n_features: Any) -> Any:
        return self.positions(n_features) * (self.stride // self.width * self.itemsize)

    def panel(self, panels: Pointer, first_row: Value, n_features: Value) -> Pointer:
        return panels.advance(first_row * self.row_bytes(n_features))

    def totals_at(self, totals: Pointer, first_row: Value) -> dict[Expr, Pointer]:
        """Each total for the rows of the panel that starts at ``first_row``."""
        first = totals + first_row * len(self.totals)
        return {
            node: (first + index * self.width).view(I32 if node.kind == "word" else totals.element)
            for index, node in enumerate(self.totals)
        }

    def pack(self, rows: Rows, features: Features, panels: Pointer, totals: Pointer) -> None:
        """Copy ``rows`` into ``panels``. The ``totals`` that the channels read must be there."""

        def write(
            code: Code, rows: Rows, features: Features, panels: Pointer, totals: Pointer
        ) -> None:
            group = self.width if self.width % self.lanes else self.lanes

            def target(row: Value) -> Pointer:
                return self.panel(panels, row - row % self.width, features.count) + row % self.width

            # A choice inside the loop would leave a narrow row more set-up than copying.
            with code.branch(features.count < features_at_once(panels)) as (is_short, is_long):
                with is_short, rows.each_group(group, self.width) as (first, some):
                    self._copy_singly(some, features, target(first))
                with is_long, rows.each_group(group, self.width) as (first, some):
                    coming = some[0].advance(rows.row_bytes * group)
                    self._copy_transposed(some, coming, features, target(first))
            if any(node.args for node in self.channels):
                with code.loop(0, rows.count, self.width) as first:
                    panel = self.panel(panels, first, features.count)
                    self._write_channels(panel, features, self.totals_at(totals, first))

        outline(write, rows, features, panels, totals)

    def add_up(self, rows: Rows, features: Features, totals: Pointer) -> None:
        """Compute the totals of ``rows``."""

        def write(code: Code, rows: Rows, features: Features, totals: Pointer) -> None:
            with code.loop(0, rows.count, self.width) as first, code.loop(0, self.width) as lane:
                row = {self.side: rows[first + lane]}
                along = AlongRows.of(self.parameters, features.param_buffer, features.count, **row)
                along.reduce(self.totals)
                for node, places in self.totals_at(totals, first).items():
                    places[lane] = along.evaluate(node)

        if self.totals:
            outline(write, rows, features, totals)

    def _copy_transposed(
        self, rows: list[Pointer], coming: Pointer, features: Features, panel: Pointer
    ) -> None:
        code, at_once = panel.code, features_at_once(panel)
        ahead = code.variable(0)

        def copy(feature: Value, position: Value, apart: Value | int) -> None:
            # So many short streams defeat the CPU's own prefetcher.
            for offset in range(0, len(rows) * at_once, CACHE_LINE // size_of(panel.element)):
                (coming + (ahead.value + offset)).prefetch()
            ahead.value = ahead.value + len(rows) * at_once
            for index, vector in enumerate(transposed(rows, feature)):
                panel[(position + apart * index) * self.stride] = vector

        # The last few overlap earlier places, which the interleaved ones then overwrite.
        with code.loop(features.interleaved, features.count, at_once) as start:
            feature = start.at_most(features.count - at_once)
            copy(feature, feature, 1)
        with order.each_interleaved(features.interleaved, at_once) as place:
            copy(*place)

    def _copy_singly(self, rows: list[Pointer], features: Features, panel: Pointer) -> None:
        with panel.code.loop(0, features.count) as feature:
            for lane, row in enumerate(rows):
                panel[feature * self.stride + lane] = row[feature]

    def _write_channels(
        self, panel: Pointer, features: Features, totals: dict[Expr, Pointer]
    ) -> None:
        known = {node: places.load(0, self.width) for node, places in totals.items()}
        scalars = scalar_scope(self.parameters, features.param_buffer).given(known)
        with panel.code.loop(0, features.count) as position:
            slot = panel + position * self.stride
            raw = {row_leaf(self.side, panel): slot.load(0, self.width)}
            scope = scalars.given(raw | features.vectors_at(self.parameters, position))
            for index, node in enumerate(self.channels):
                slot[index * self.width] = scope.evaluate(node)
