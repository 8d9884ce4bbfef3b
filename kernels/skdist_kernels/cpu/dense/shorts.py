"""Products of whole numbers, which a tile sums exactly in integer arithmetic.

Two features share a 32-bit word of a panel, and x86 multiplies and adds both in one instruction.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from skdist_kernels.cpu.dense.along_rows import AlongRows
from skdist_kernels.cpu.dense.packing import Features, Packer, Rows, outline
from skdist_kernels.cpu.llvm.ir import I16, I32, Code, Pointer, Value
from skdist_kernels.cpu.llvm.render import Reducer, Scope
from skdist_kernels.cpu.llvm.small_integers import CodeType
from skdist_kernels.expression import Expr, total

MAX_NORMS = 2**30
_LABEL, _EDGE = "short factors", 2**15 - 1
_WORDS = CodeType(bits=16, p=2)
WORD_BYTES = 4


def short_dot(x: Expr, y: Expr) -> Expr:
    """Σ x·y for whole numbers, rounded once. It is right if Σx² + Σy² is below ``MAX_NORMS``.

    It must be a formula's only reduction over both rows.
    """
    return total(Expr("mul", x, y, label=_LABEL))


def is_short_dot(reduction: Expr) -> bool:
    return reduction.args[0].label == _LABEL


def shorts_are_faster(dtype: np.dtype) -> bool:
    """Without that instruction, they are no faster than float32."""
    return dtype.itemsize > WORD_BYTES or not _WORDS.keeps_pairs


class ShortDot(Reducer):
    """One run takes all the terms, since it rounds nothing."""

    max_run = 2**62

    def __init__(self, node: Expr, element: Any) -> None:
        super().__init__(node, element)
        self.n_registers = 2 if _WORDS.keeps_pairs else 1

    def start(self, code: Code, width: int) -> Value:
        return _WORDS.start(code.constant(0, I32, width))

    def step(self, running: Value, scope: Scope) -> Value:
        x, y = map(scope.evaluate, self.term.args)
        return _WORDS.step(running, [x], [y])

    def close(self, running: Value) -> Value:
        return _WORDS.close(running).cast(self.element)


class ShortPacker(Packer):
    """Rounds a panel's rows into the place of the next panel, and packs their words from there."""

    n_spare = 1

    def positions(self, n_features: Any) -> Any:
        return (n_features + 1) // 2

    def panel(self, panels: Pointer, first_row: Value, n_features: Value) -> Pointer:
        return super().panel(panels.view(I32), first_row, n_features)

    def pack(self, rows: Rows, features: Features, panels: Pointer, totals: Pointer) -> None:
        copier = Packer(self.side, self.width, self.lanes, WORD_BYTES, [], [], self.parameters)

        def write(code: Code, rows: Rows, features: Features, panels: Pointer) -> None:
            n_words = self.positions(features.count)
            with code.loop(0, rows.count, self.width) as first:
                staged = self.panel(panels, first + self.width, features.count)
                with code.loop(0, self.width) as lane:
                    words = staged + lane * n_words
                    words[n_words - 1] = 0
                    self._write_row(rows[first + lane], features, words.view(I16))
                copier.pack(
                    Rows(staged, n_words * WORD_BYTES, code.constant(self.width)),
                    replace(features, count=n_words),
                    self.panel(panels, first, features.count),
                    panels,
                )

        outline(write, rows, features, panels)

    def _write_row(self, row: Pointer, features: Features, shorts: Pointer) -> None:
        def store(feature: Value, values: Value) -> None:
            # LLVM leaves the conversion undefined for NaN and for a number out of range.
            clipped = (values > -_EDGE).select(values, -_EDGE).at_most(_EDGE)
            shorts[feature] = clipped.cast(I32).cast(I16)

        [channel], rows = self.channels, {self.side: row}
        along = AlongRows.of(self.parameters, features.param_buffer, features.count, **rows)
        along.each_feature(channel, store)
