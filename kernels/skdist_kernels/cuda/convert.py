"""Blocks of shape (items, rows, features) on the GPU, from any real dtype to a kernel's."""

from __future__ import annotations

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import THREADS, as_stored, ceil_div, typed_kernel

_NUMBERS, _TRUTHS, _WORDS = range(3)


def _fill(
    gpu: Gpu, name: str, source: DeviceArray, shape: tuple[int, ...], dtype: np.dtype, *how: int
) -> DeviceArray:
    out, stored = gpu.xp.empty(shape, dtype), as_stored(source, source.dtype.name)
    kernel = typed_kernel(name, Source=source.dtype.name, Result=dtype.name)
    kernel(gpu, ceil_div(out.size, THREADS), stored, *how, out)
    return out


def as_numbers(gpu: Gpu, block: DeviceArray, dtype: np.dtype) -> DeviceArray:
    """``block`` itself if it has that dtype."""
    if block.dtype == dtype:
        return block
    return _fill(gpu, "convert", block, block.shape, dtype, _NUMBERS, 0, 0)


def as_truths(gpu: Gpu, block: DeviceArray, n_bits: int | None, dtype: np.dtype) -> DeviceArray:
    """Words of 32 truths if ``dtype`` is int32, and else one 0 or 1 for each.

    With ``n_bits``, the rows are bytes from ``np.packbits``.
    """
    count = block.shape[2] if n_bits is None else n_bits
    form, width = (_WORDS, ceil_div(count, 32)) if dtype == np.int32 else (_TRUTHS, count)
    shape = (*block.shape[:2], width)
    return _fill(gpu, "convert", block, shape, dtype, form, n_bits is not None, count)


def unfolded(
    gpu: Gpu, condensed: DeviceArray, n: int, rows: slice, columns: slice, dtype: np.dtype
) -> DeviceArray:
    """A block of the upper triangle, from the condensed form (items, pairs) for ``n`` rows."""
    shape = (len(condensed), rows.stop - rows.start, columns.stop - columns.start)
    return _fill(gpu, "unfold", condensed[:, None], shape, dtype, n, rows.start, columns.start)
