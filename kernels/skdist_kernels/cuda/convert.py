"""Conversions of blocks (items, rows, features) on the GPU, from any real dtype to a kernel's."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import THREADS, as_stored, ceil_div, typed_kernel

_WORD_BITS = 32


class _Conversion(IntEnum):
    """What each element of the result holds, as in src/convert.cu."""

    NUMBERS = 0
    TRUTHS = 1
    WORDS = 2


def _convert(
    gpu: Gpu,
    block: DeviceArray,
    out: DeviceArray,
    conversion: _Conversion,
    is_packed: bool = False,
    n_truths: int = 0,
) -> None:
    kernel = typed_kernel("convert", Source=block.dtype.name, Result=out.dtype.name)
    stored = as_stored(block, block.dtype.name)
    kernel(gpu, ceil_div(out.size, THREADS), stored, conversion, is_packed, n_truths, out)


def as_numbers(gpu: Gpu, block: DeviceArray, dtype: np.dtype) -> DeviceArray:
    """Return the values of ``block`` in ``dtype``. That is the block itself if it has the dtype."""
    if block.dtype == dtype:
        return block
    out = gpu.xp.empty(block.shape, dtype)
    _convert(gpu, block, out, _Conversion.NUMBERS)
    return out


def as_truths(gpu: Gpu, block: DeviceArray, n_bits: int | None, dtype: np.dtype) -> DeviceArray:
    """Return whether each value is not 0: 32 to a word if ``dtype`` is int32, or else as 0 or 1.

    With ``n_bits``, each row holds that many truths already, as bytes from ``np.packbits``.
    """
    n_items, n_rows, n_features = block.shape
    n_truths = n_features if n_bits is None else n_bits
    if dtype == np.int32:
        conversion = _Conversion.WORDS
        width = ceil_div(n_truths, _WORD_BITS)
    else:
        conversion = _Conversion.TRUTHS
        width = n_truths
    out = gpu.xp.empty((n_items, n_rows, width), dtype)
    _convert(gpu, block, out, conversion, is_packed=n_bits is not None, n_truths=n_truths)
    return out


def unfolded(
    gpu: Gpu, condensed: DeviceArray, n: int, rows: slice, columns: slice, dtype: np.dtype
) -> DeviceArray:
    """Return a block of an n by n upper triangle, from its condensed form (items, pairs).

    The block holds zeros on and below the diagonal.
    """
    shape = (len(condensed), rows.stop - rows.start, columns.stop - columns.start)
    out = gpu.xp.empty(shape, dtype)
    kernel = typed_kernel("unfold", Source=condensed.dtype.name, Result=dtype.name)
    stored = as_stored(condensed[:, None], condensed.dtype.name)
    kernel(gpu, ceil_div(out.size, THREADS), stored, n, rows.start, columns.start, out)
    return out
