"""A test of a GPU's tensor cores before their first use, as NVIDIA does not say how they round."""

from __future__ import annotations

import numpy as np

from skdist_kernels.cuda.gpu import Gpu
from skdist_kernels.cuda.launch import empty_argument
from skdist_kernels.cuda.panels import PANEL
from skdist_kernels.cuda.tiles import split_product_loop
from skdist_kernels.expression import X, Y, total
from skdist_kernels.formula import Formula

_N_FEATURES = 32
"""Two steps of a tensor core."""

_MAX_RELATIVE_ERROR = 2.0**-19
"""The error that the kernels allow for, as a share of the sum of the products' sizes.

The split into two float16 parts costs up to 4 · 2⁻²³, and the truncated sum of a step 10 · 2⁻²³.
"""


def tensor_cores_are_accurate(gpu: Gpu) -> bool:
    """Return whether one tile of dot products errs no more than the kernels assume."""
    # The values span eight binary orders, so that a sum must drop bits. They have one sign, so
    # that the errors of truncation add up.
    exponents = np.random.default_rng(0).uniform(-8, 0, (2, 1, PANEL, _N_FEATURES))
    x, y = (2**exponents).astype(np.float32)
    exact = x[0].astype(np.float64) @ y[0].T

    loop = split_product_loop(Formula(total(X * Y)), _N_FEATURES)
    with gpu.selected():
        no_params = empty_argument(gpu, np.float32)
        x_block = loop.block(gpu, "x", gpu.upload(x), no_params)
        y_block = loop.block(gpu, "y", gpu.upload(y), no_params)
        out = gpu.xp.empty((1, PANEL, PANEL), np.float32)
        loop.store(gpu, x_block, y_block, no_params, out)
        wait_for_products = gpu.download(out)
        products = wait_for_products()[0]
    return bool((abs(products - exact) <= _MAX_RELATIVE_ERROR * exact).all())
