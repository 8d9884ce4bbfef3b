"""Where to cut operands and results into the blocks that tasks take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from dask.utils import parse_bytes

import dask
from skdist._inputs.dask_array import DaskOperand
from skdist._inputs.operand import Operand

Sizes = tuple[int, ...]
"""The lengths of the blocks along one axis. One of those for each axis is Dask's *chunks*."""


def _edges(sizes: Sizes) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


def slices(sizes: Sizes) -> list[slice]:
    """Return the part of the axis that each block covers."""
    return [slice(start, stop) for start, stop in itertools.pairwise(_edges(sizes))]


def block_indices(chunks: Sequence[Sizes]) -> Iterator[tuple[int, ...]]:
    """Yield the index of every block, in C order."""
    return itertools.product(*(range(len(sizes)) for sizes in chunks))


def common(*cuts: Sizes) -> Sizes:
    """Cut an axis wherever any of ``cuts`` does. Only an empty axis keeps an empty block."""
    edges = sorted({edge for sizes in cuts for edge in _edges(sizes)})
    sizes = tuple(stop - start for start, stop in itertools.pairwise(edges))
    return sizes or (0,)


def capped(sizes: Sizes, max_size: int) -> Sizes:
    """Split each block that is longer than ``max_size`` into even parts."""
    parts: list[int] = []
    for size in common(sizes):
        n_parts = max(math.ceil(size / max(max_size, 1)), 1)
        # These differ by at most 1, and add up to the size.
        parts += [(size + part) // n_parts for part in range(n_parts)]
    return tuple(parts)


def _block_bytes() -> int:
    """Return the size that Dask's settings want a block to have."""
    return parse_bytes(dask.config.get("array.chunk-size"))


def _largest_block(chunks: Sequence[Sizes]) -> int:
    """Return the number of values in the largest block."""
    return math.prod(max(sizes) for sizes in chunks)


def own_chunks(operand: Operand) -> tuple[Sizes, ...]:
    """Return the blocks along each axis of ``operand.shape``.

    A Dask array has its own. Rows in memory are cut into blocks of the size that Dask prefers.
    """
    uncut = tuple((size,) for size in operand.shape)
    if isinstance(operand, DaskOperand):
        return (*operand.data.chunks, *uncut[operand.data.ndim :])
    *batch, rows, features = uncut
    n_values = math.prod(operand.batch) * int(operand.row_starts[-1])
    n_bytes = max(n_values * operand.dtype.itemsize, 1)
    return (*batch, capped(rows, _block_bytes() * operand.n_rows // n_bytes), features)


def row_sizes(operand: Operand) -> Sizes:
    """Return the operand's own blocks of rows, cut shorter if whole rows would make them too large.

    A task needs whole rows, so the blocks of an array that is cut along its features are joined.
    """
    chunks = own_chunks(operand)
    *batch, rows, features = chunks
    max_values = max(_largest_block(chunks), _block_bytes() // operand.dtype.itemsize)
    row_values = max(_largest_block(batch) * sum(features), 1)
    return capped(rows, max_values // row_values)


def batch_sizes(batch: tuple[int, ...], *operands: Operand) -> list[Sizes]:
    """For each axis of the batch, return blocks that suit the operands which have all of it."""
    operand_chunks = [own_chunks(operand)[:-2] for operand in operands]
    result = []
    # The axes count from the end, as those of a broadcast operand line up with the last.
    for axis in range(-len(batch), 0):
        cuts = [chunks[axis] for chunks in operand_chunks if len(chunks) >= -axis]
        result.append(common(*(sizes for sizes in cuts if sum(sizes) == batch[axis])))
    return result


def matrix_chunks(batch: list[Sizes], rows: Sizes, columns: Sizes, dtype: np.dtype) -> list[Sizes]:
    """Return blocks of a matrix that are no larger than Dask's ``array.chunk-size``.

    Two input blocks of a modest size can have terabytes of distances between them.
    """
    max_values = max(_block_bytes() // dtype.itemsize, 1)
    # A block is square, unless one side is short and leaves room for the other.
    side = math.isqrt(max_values)
    max_height = max(side, max_values // max(columns))
    max_width = max(side, max_values // max(rows))
    chunks = [capped(rows, max_height), capped(columns, max_width)]
    for sizes in reversed(batch):
        chunks.insert(0, capped(sizes, max_values // _largest_block(chunks)))
    return chunks
