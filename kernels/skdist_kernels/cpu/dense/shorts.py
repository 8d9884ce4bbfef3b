"""Products of whole numbers, which a tile sums exactly in integer arithmetic.

Two features share a 32-bit word of a panel, and x86 multiplies and adds both in one instruction.
"""

from __future__ import annotations

import numpy as np

from skdist_kernels.cpu.dense.packing import Count, Features, Packer, Rows
from skdist_kernels.cpu.llvm.ir import I16, I32, Code, Element, Pointer, Value
from skdist_kernels.cpu.llvm.render import Reducer, Scope
from skdist_kernels.cpu.llvm.small_integers import CodeType
from skdist_kernels.expression import Expr, total

MAX_NORMS = 2**30
"""While the squared norms of two rows sum to less than this, no sum of products leaves 31 bits."""
WORD_BYTES = 4

_LABEL = "short factors"
_MAX_SHORT = 2**15 - 1
_WORDS = CodeType(bits=16, p=2)


def short_dot(x: Expr, y: Expr) -> Expr:
    """Return Σ x·y for whole numbers, rounded once.

    It is right if Σx² + Σy² is below ``MAX_NORMS``. It must be
    a formula's only reduction over both rows.
    """
    return total(Expr("mul", x, y, label=_LABEL))


def is_short_dot(reduction: Expr) -> bool:
    return reduction.args[0].label == _LABEL


def shorts_are_faster(dtype: np.dtype) -> bool:
    """Say whether shorts beat floats of this dtype. Only x86's instruction beats float32."""
    return dtype.itemsize > WORD_BYTES or not _WORDS.keeps_pairs


class ShortDot(Reducer):
    """Sums the products of shorts in 32 bits. That rounds nothing, so one run takes all terms."""

    max_run = 2**62

    def __init__(self, node: Expr, element: Element) -> None:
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
    """Packs two features to a word.

    The rows of a panel are first converted into the place of the next panel. From there their words
    are packed as any others are.
    """

    n_spare = 1

    def positions(self, n_features: Count) -> Count:
        return (n_features + 1) // 2

    def panel(self, panels: Pointer, first_row: Value, n_features: Value) -> Pointer:
        return super().panel(panels.view(I32), first_row, n_features)

    def _write_packing(
        self, rows: Rows, features: Features, panels: Pointer, totals: Pointer
    ) -> None:
        code = panels.code
        word_packer = Packer(
            side=self.side,
            width=self.width,
            lanes=self.lanes,
            itemsize=WORD_BYTES,
            channels=[],
            totals=[],
            parameters=self.parameters,
        )
        n_words = self.positions(features.n_features)
        with code.loop(0, rows.n_rows, self.width) as first:
            staged = self.panel(panels, first + self.width, features.n_features)
            with code.loop(0, self.width) as lane:
                words = staged + lane * n_words
                words[n_words - 1] = 0  # An odd number of features leaves half of it unwritten.
                self._write_row(rows.at(first + lane), features, words.view(I16))
            staged_rows = Rows(staged, n_words * WORD_BYTES, code.constant(self.width))
            panel = self.panel(panels, first, features.n_features)
            word_packer.pack(staged_rows, features._replace(n_features=n_words), panel, totals)

    def _write_row(self, row: Pointer, features: Features, shorts: Pointer) -> None:
        """Convert the channel of one row to shorts."""

        def store(feature: Value, values: Value) -> None:
            # LLVM leaves the conversion undefined for NaN and for a number out of range.
            clipped = (values > -_MAX_SHORT).select(values, -_MAX_SHORT).at_most(_MAX_SHORT)
            shorts[feature] = clipped.cast(I32).cast(I16)

        [channel] = self.channels
        self._along(row, features).each_feature(channel, store)
