"""The loop that gives the clusters of a sorted list of merges the numbers that SciPy gives them."""

from __future__ import annotations

from functools import cache

import numpy as np

from skdist._linkage.loops.common import FLOATS, INTEGERS, PAIRS, source_digest
from skdist_kernels.cpu.llvm.arguments import ArrayType
from skdist_kernels.cpu.llvm.compile import Kernel, build_kernel
from skdist_kernels.cpu.llvm.ir import F64, Array, Code
from skdist_kernels.cpu.search.union_loop import find_root

SIZE_COLUMN = 3
"""The column of a linkage matrix that has the number of rows in a cluster."""


def _write(code: Code, pairs: Array, parents: Array, sizes: Array, Z: Array) -> None:
    n_merges = pairs.shape[0]
    with code.loop(0, n_merges) as merge:
        cluster = n_merges + 1 + merge
        size = code.constant(0, F64)
        for side in (0, 1):
            child = find_root(parents.data, pairs.row(merge)[side])
            parents.data[child] = cluster
            Z.row(merge)[side] = child.cast(F64)
            size = size + sizes.data[child]
        sizes.data[cluster] = size
        Z.row(merge)[SIZE_COLUMN] = size


@cache
def numbering_loop() -> Kernel:
    """A kernel of ``(pairs, parents, sizes, Z)``, which fills all of ``Z`` but its heights.

    ``pairs`` has a row from each side of each merge. ``parents`` and ``sizes`` are scratch with an
    element for each of the 2n - 1 clusters, and must start as ``arange`` and as ones.
    """
    arguments = [PAIRS, INTEGERS, FLOATS, ArrayType(np.float64, 2)]
    return build_kernel(_write, arguments, "linkage numbering", source_digest())
