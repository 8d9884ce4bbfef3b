"""The distance to a reference that is read as it is stored, and prepared on the spot."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from skdist_kernels.cpu.dense.along_rows import AlongRows, pair_value
from skdist_kernels.cpu.llvm.ir import CACHE_LINE, Array, Code, Pointer, Value
from skdist_kernels.cpu.llvm.stored import Number, convert_row
from skdist_kernels.expression import Expr
from skdist_kernels.formula import Formula, Parameters

_PREFETCHED_LINES = 6
"""So many cache lines of a row are asked for. The CPU's own prefetcher follows from there."""
_ROW_PADDING = 64
"""The steps that prepare a row write whole vectors, and so up to this many values past its end."""


class StoredDistance(NamedTuple):
    """A metric between a prepared query and a stored reference.

    Attributes
    ----------
    formula : the metric on prepared rows.
    maps : the steps that prepare a reference.
    stored : the form in which a reference is stored.
    dtype : that of the arithmetic.
    """

    formula: Formula
    maps: tuple[Expr, ...]
    stored: Number
    dtype: np.dtype

    @property
    def roots(self) -> list[Expr]:
        return [*self.formula.roots, *self.maps]

    @property
    def identity(self) -> list[object]:
        """Its part of a kernel's cache key."""
        return [self.formula.digest, [step.digest for step in self.maps], self.stored]

    def value(
        self, parameters: Parameters, param_buffer: Pointer, x: Pointer, y: Pointer, scratch: Array
    ) -> Value:
        """Write a call for the direct value, to the bit as the other routes prepare and sum it.

        ``scratch`` is from :func:`new_scratch`, and also gives the number of features.
        """

        def write(
            code: Code, param_buffer: Pointer, width: Value, x: Pointer, y: Pointer, *spare: Pointer
        ) -> Value:
            # Each step reads the last one's row, and writes the other spare row.
            targets = itertools.cycle(spare)
            if self.stored != Number("f", self.dtype.itemsize):
                target = next(targets)
                convert_row(self.stored, y, target, width)
                y = target
            for expression in self.maps:
                target = next(targets)
                row = AlongRows.of(parameters, param_buffer, width, x=y)
                row.each_feature(expression, target.__setitem__)
                y = target
            return pair_value(self.formula, parameters, param_buffer, width, x, y)

        width = scratch.shape[1] - _ROW_PADDING
        distance = param_buffer.code.function(write)
        return distance(param_buffer, width, x, y, scratch.row(0), scratch.row(1))


def new_scratch(x: np.ndarray) -> np.ndarray:
    """Return room for two rows like those of ``x``."""
    return np.empty((2, x.shape[1] + _ROW_PADDING), x.dtype)


def prefetch_row(row: Pointer) -> None:
    for line in range(_PREFETCHED_LINES):
        row.advance(line * CACHE_LINE).prefetch()
