"""Where to cut operands into the blocks that tasks take."""

from __future__ import annotations

import itertools
import math

import numpy as np
from dask.utils import parse_bytes

import dask
from skdist._inputs.dask_array import DaskOperand
from skdist._inputs.operand import Operand

Sizes = tuple[int, ...]
"""The lengths of the blocks along one axis."""


def _offsets(sizes: Sizes) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


def slices(sizes: Sizes) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(_offsets(sizes))))


def common(*cuts: Sizes) -> Sizes:
    """Cut wherever any of them does, and drop empty blocks."""
    edges = sorted({edge for sizes in cuts for edge in _offsets(sizes)})
    return tuple(stop - start for start, stop in itertools.pairwise(edges)) or (0,)


def capped(sizes: Sizes, most: int) -> Sizes:
    """Split each block that is longer than ``most`` into even parts."""
    parts: list[int] = []
    for size in common(sizes):
        count = max(math.ceil(size / max(most, 1)), 1)
        parts += [(size + part) // count for part in range(count)]
    return tuple(parts)


def _block_bytes() -> int:
    return parse_bytes(dask.config.get("array.chunk-size"))


def own_chunks(operand: Operand) -> tuple[Sizes, ...]:
    """The blocks along each axis of ``operand.shape``. Rows in memory get some of Dask's size."""
    whole = tuple((size,) for size in operand.shape)
    if isinstance(operand, DaskOperand):
        return (*operand.data.chunks, *whole[operand.data.ndim :])
    n_bytes = math.prod(operand.batch) * int(operand.row_starts[-1]) * operand.dtype.itemsize
    rows = capped(whole[-2], _block_bytes() * operand.n_rows // (n_bytes or 1))
    return (*whole[:-2], rows, whole[-1])


def row_sizes(operand: Operand) -> Sizes:
    """The operand's own, unless joining its features would make blocks too large."""
    *batch, rows, features = chunks = own_chunks(operand)
    max_values = max(math.prod(map(max, chunks)), _block_bytes() // operand.dtype.itemsize)
    return capped(rows, max_values // (math.prod(map(max, batch)) * sum(features) or 1))


def batch_sizes(batch: tuple[int, ...], *operands: Operand) -> list[Sizes]:
    """For each axis of the batch, blocks that suit the operands that are not broadcast on it."""
    own = [own_chunks(operand)[:-2] for operand in operands]
    return [
        common(*(c[axis] for c in own if len(c) >= -axis and sum(c[axis]) == batch[axis]))
        for axis in range(-len(batch), 0)
    ]


def matrix_chunks(batch: list[Sizes], rows: Sizes, columns: Sizes, dtype: np.dtype) -> list[Sizes]:
    """Blocks of a result that are no larger than Dask's ``array.chunk-size``.

    Two input blocks of a modest size can have terabytes of distances between them.
    """
    room = max(_block_bytes() // dtype.itemsize, 1)
    side = math.isqrt(room)
    height, width = max(side, room // max(columns)), max(side, room // max(rows))
    chunks = [capped(rows, height), capped(columns, width)]
    for sizes in reversed(batch):
        chunks.insert(0, capped(sizes, room // math.prod(map(max, chunks))))
    return chunks
