"""The loop that finds each component's cheapest edge in a list of edges."""

from __future__ import annotations

from functools import cache

import numpy as np

from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import I64, Array, Code, Value

INDEX_BITS = 32
"""A *pair* is one integer, with the lower index above these bits and the higher one in them."""


@cache
def cheapest_edge_loop(dtype: np.dtype) -> Kernel:
    """A kernel of ``(labels, weights, pairs, best_weights, best_pairs)``.

    An edge between two components replaces the best of each if it has a lower weight, or the same
    and a lower pair. Those edges move to the front of the list, and their number is returned.
    """

    def write(code: Code, labels: Array, *arrays: Array) -> Value:
        weights, pairs, best_weights, best_pairs = (each.data for each in arrays)
        n_kept = code.variable(0)
        with code.loop(0, arrays[0].shape[0]) as edge:
            weight, pair = weights[edge], pairs[edge]
            rows = pair >> INDEX_BITS, pair & (2**INDEX_BITS - 1)
            ends = [labels.data[row].cast(I64) for row in rows]
            is_between = ends[0].ne(ends[1])
            weights[n_kept.value], pairs[n_kept.value] = weight, pair
            n_kept.value = n_kept.value + is_between.cast(I64)
            for end in ends:
                best = best_weights[end]
                with (
                    code.when(is_between & (weight <= best), likely=False),
                    code.when((weight < best) | (pair < best_pairs[end])),
                ):
                    best_weights[end], best_pairs[end] = weight, pair
        return n_kept.value

    edges = [ArrayType(dtype, 1), ArrayType(np.int64, 1)]
    return build_kernel(write, [ArrayType(np.int32, 1), *edges, *edges], "cheapest edges")
