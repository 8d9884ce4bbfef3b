"""NVIDIA does not say how tensor cores round, so each GPU's are tested before their first use."""

from __future__ import annotations

import numpy as np

from skdist_kernels.cuda.gpu import Gpu
from skdist_kernels.cuda.panels import PANEL
from skdist_kernels.cuda.tiles import split_product_loop
from skdist_kernels.expression import X, Y, total
from skdist_kernels.formula import Formula

_N_FEATURES = 32
_MAX_ERROR = 2.0**-19  # Of the sum of the products' sizes: the split, and one truncated step.


def tensor_cores_are_accurate(gpu: Gpu) -> bool:
    """Whether one tile of products, of many sizes and one sign, errs as the kernels assume."""
    sizes = 2 ** np.random.default_rng(0).uniform(-8, 0, (2, 1, PANEL, _N_FEATURES))
    x, y = sizes.astype(np.float32)
    loop = split_product_loop(Formula(total(X * Y)), _N_FEATURES)
    with gpu.selected():
        param_buffers, out = (
            gpu.xp.empty(shape, np.float32) for shape in [(1, 1, 0), (1, PANEL, PANEL)]
        )
        blocks = [
            loop.block(gpu, side, gpu.upload(rows), param_buffers)
            for side, rows in [("x", x), ("y", y)]
        ]
        loop.store(gpu, blocks[0], blocks[1], param_buffers, out)
        found = gpu.download(out)()[0]
    exact = x[0].astype(np.float64) @ y[0].T
    return bool((abs(found - exact) <= _MAX_ERROR * exact).all())
