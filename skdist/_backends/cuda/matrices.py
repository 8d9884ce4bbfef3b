"""Distances on a GPU. A result that belongs on the host is streamed there, block by block."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from skdist._backends.cuda.blocks import condensed_rows
from skdist._backends.cuda.route import Pairs, Route
from skdist._backends.cuda.streaming import (
    STREAMED_COPIES,
    ResultQueue,
    queued_blocks,
    queued_results,
)
from skdist._utils.chunking import UNBATCHED, Block, gen_slices, length
from skdist._utils.routes import RouteName, note_route
from skdist_kernels.cuda.gpu import DeviceArray
from skdist_kernels.cuda.rows import paired_kernel
from skdist_kernels.cuda.tiles import mirror
from skdist_kernels.layout import Layout

if TYPE_CHECKING:
    from skdist._inputs.types import Array


def store_matrix_of_alike(
    out: DeviceArray, differs: DeviceArray, route: Route, budget: int
) -> None:
    """Fill the whole matrix of two operands that may be equal, without waiting to learn if so.

    The kernels read the flag ``differs``. For equal operands they compute one triangle and mirror
    it, just as :func:`store_matrix` does.
    """
    limits = route.matrix_limits(budget, pair_bytes=0)
    n = route.problem.n_rows
    for block, pairs, _ in queued_blocks(route, limits, route.fastest, slice(0, n), upper=False):
        squares = out[block.items]
        target = squares[:, block.rows, block.columns]
        pairs.store(block.rows, block.columns, target, Layout.FULL, differs)
        if block.rows.stop == block.columns.stop == n:
            mirror(route.gpu, squares, differs)


def store_matrix(out: Array, rows: slice, layout: Layout, route: Route, budget: int) -> None:
    """Fill some rows of the matrix, or one triangle and its mirror image, or the condensed form."""
    pair_bytes = 0 if route.gpu.holds(out) else STREAMED_COPIES * out.itemsize
    limits = route.matrix_limits(budget, pair_bytes)
    is_triangle = layout != Layout.FULL
    for block, pairs, queue in queued_blocks(route, limits, route.fastest, rows, is_triangle):
        items_out = out[block.items]
        if layout == Layout.CONDENSED:
            _store_condensed(route, queue, pairs, block, items_out)
            continue
        rows_in_out = slice(block.rows.start - rows.start, block.rows.stop - rows.start)
        target = items_out[:, rows_in_out, block.columns]
        values = queue.room(target)
        pairs.store(block.rows, block.columns, values, layout)
        if is_triangle:
            _store_mirror_image(route, queue, values, block, items_out)
        queue.send(values, target)


def _store_condensed(
    route: Route, queue: ResultQueue, pairs: Pairs, block: Block, out: Array
) -> None:
    """Put a block's pairs above the diagonal into ``out``, of shape (items, pairs)."""
    rows = block.rows
    columns = block.columns
    if route.gpu.holds(out):
        pairs.store(rows, columns, out[:, None], Layout.CONDENSED)
        return

    def condense(on_host: np.ndarray) -> None:
        for in_block, in_condensed in condensed_rows(route.problem.n_rows, rows, columns):
            out[in_condensed] = on_host[in_block]

    values = route.gpu.xp.empty((len(out), length(rows), length(columns)), out.dtype)
    pairs.store(rows, columns, values, Layout.UPPER)
    queue.hand_over(values, condense)


def _store_mirror_image(
    route: Route, queue: ResultQueue, values: DeviceArray, block: Block, out: Array
) -> None:
    """See to the mirror image of a block of the upper triangle of ``out`` (items, n, n)."""
    if route.gpu.holds(out):
        # On the GPU, the whole triangle is mirrored once, after its last block.
        if block.rows.stop == route.problem.n_rows:
            mirror(route.gpu, out)
    elif block.rows == block.columns:
        mirror(route.gpu, values)
    else:
        queue.send(values.swapaxes(1, 2), out[:, block.columns, block.rows])


def store_paired(out: Array, route: Route, budget: int) -> None:
    """Fill the paired distances of a problem without a batch."""
    note_route(RouteName.CUDA_TILES)
    limits = route.limits(budget)
    step = min(limits.rows, limits.columns, limits.pairs)
    kernel = paired_kernel(route.metric.formula, route.dtype)
    with queued_results(route, len(out)) as queue:
        for rows in gen_slices(0, len(out), step):
            x = route.prepare(route.x, UNBATCHED, rows)
            y = route.prepare(route.y, UNBATCHED, rows)
            distances = kernel(route.gpu, x, route.param_buffers, y)
            queue.send(distances[0, :, 0], out[rows])
            queue.end_block(length(rows))
