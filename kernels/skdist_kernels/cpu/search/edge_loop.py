"""The loop that finds each component's cheapest edge in a list of edges."""

from __future__ import annotations

from functools import cache

import numpy as np

from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import I64, Array, Code, Value

INDEX_BITS = 32
"""A *pair* is one integer, with the lower index above these bits and the higher one in them."""
INDEX_MASK = 2**INDEX_BITS - 1


def _write(
    code: Code, labels: Array, weights: Array, pairs: Array, best_weights: Array, best_pairs: Array
) -> Value:
    n_kept = code.variable(0)
    with code.loop(0, weights.shape[0]) as edge:
        weight = weights.data[edge]
        pair = pairs.data[edge]
        lower_component = labels.data[pair >> INDEX_BITS].cast(I64)
        higher_component = labels.data[pair & INDEX_MASK].cast(I64)
        is_between = lower_component.ne(higher_component)

        # Every edge is written, and only those that count are kept, so that no branch is needed.
        weights.data[n_kept.value] = weight
        pairs.data[n_kept.value] = pair
        n_kept.value = n_kept.value + is_between.cast(I64)

        for component in (lower_component, higher_component):
            best_weight = best_weights.data[component]
            with (
                code.when(is_between & (weight <= best_weight), likely=False),
                code.when((weight < best_weight) | (pair < best_pairs.data[component])),
            ):
                best_weights.data[component] = weight
                best_pairs.data[component] = pair
    return n_kept.value


@cache
def cheapest_edge_loop(dtype: np.dtype) -> Kernel:
    """A kernel of ``(labels, weights, pairs, best_weights, best_pairs)``.

    ``labels`` has the component of each row. An edge between two components replaces the best edge
    of each if it has a lower weight, or the same weight and a lower pair. The edges between
    components move to the front of the list, and the kernel returns their number.
    """
    labels = ArrayType(np.int32, 1)
    weights = ArrayType(dtype, 1)
    pairs = ArrayType(np.int64, 1)
    return build_kernel(_write, [labels, weights, pairs, weights, pairs], "cheapest edges")
