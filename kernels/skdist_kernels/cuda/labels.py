"""Sums by label, which serve the silhouette and the gradient of a minimum's offsets."""

from __future__ import annotations

from skdist_kernels.cuda.gpu import DeviceArray, Gpu
from skdist_kernels.cuda.launch import NO_DIAGONAL, THREADS, ceil_div, plain_kernel, resident_blocks


def add_by_label(
    gpu: Gpu,
    values: DeviceArray,
    labels: DeviceArray,
    sums: DeviceArray,
    skipped_diagonal: int = NO_DIAGONAL,
) -> None:
    """Add each column of ``values`` to the sums of its labels, as src/label_sums.cu describes."""
    n_items, n_labels, n_rows = sums.shape
    # Few rows still fill the GPU, if the labels of each are shared out among several threads.
    wanted_parts = ceil_div(resident_blocks(gpu) * THREADS, max(n_items * n_rows, 1))
    n_parts = 1 << (min(wanted_parts, n_labels).bit_length() - 1)
    n_blocks = ceil_div(n_items * n_parts * n_rows, THREADS)
    kernel = plain_kernel("label_sums", values.dtype)
    kernel(gpu, n_blocks, values, labels, skipped_diagonal, n_parts, sums)
