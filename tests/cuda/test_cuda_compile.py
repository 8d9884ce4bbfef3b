"""Every kernel compiles with NVRTC. This needs no GPU and no driver."""

from importlib import resources

import numpy as np
import pytest

import skdist
from nvrtc import compile_log, spilled_bytes
from registry import ALL_CASES, PLAIN_CASES, for_each
from skdist._backends.common.bounds import squared_limit
from skdist._backends.common.expanded import expanded_formula, safe_share
from skdist._metrics import METRICS
from skdist._metrics.spec import Context
from skdist_kernels.backward import DISTANCE, backward, pair_gradient, pair_hvp, pair_jvp
from skdist_kernels.cuda.counts import count_kernel
from skdist_kernels.cuda.derivatives import pair_values_loop, paired_rows_loop, summed_rows_loop
from skdist_kernels.cuda.folds import fold_kernels
from skdist_kernels.cuda.gradients import gradient_kernel
from skdist_kernels.cuda.launch import plain_kernel, typed_kernel
from skdist_kernels.cuda.prefilter import prefilter_kernels
from skdist_kernels.cuda.rows import paired_kernel, row_kernel
from skdist_kernels.cuda.tiles import split_product_loop, tile_loop
from skdist_kernels.expression import apply, scalar
from skdist_kernels.folds import COLUMN_OFFSET, LOGSUMEXP, MAX, SUM, Fold

ARCHITECTURES = ("sm_80", "sm_90")
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
_compiled = set()


def _bound(metric, dtype=F32):
    return METRICS[metric].build(Context(128, dtype))


def _formula(metric, dtype=F32, product=False):
    bound = _bound(metric, dtype)
    if not product:
        return bound.formula
    return expanded_formula(bound.formula, bound.euclidean, safe_share(bound.euclidean))


def _split(metric, n_features=128):
    return split_product_loop(_formula(metric, product=True), n_features)


def _prefilter(dtype):
    bound = _bound("euclidean", dtype)
    return prefilter_kernels(bound.formula, squared_limit(bound.pruning_radius), dtype)


def _tiled(name, metric, dtype=F32, n_features=128, product=False):
    return tile_loop(_formula(metric, dtype, product), dtype, n_features).kernel(name)


def _backward(name, metric, dtype=F32):
    return gradient_kernel(backward(_formula(metric, dtype), "x", dtype), dtype, 128).kernels[name]


def _folded(fold, metric="euclidean", dtype=F32):
    loop = tile_loop(_formula(metric, dtype), dtype, 128)
    return loop.kernel("fold", fold_kernels(fold, dtype).rendered)


_GAUSSIAN = Fold(SUM, apply("exp", DISTANCE * scalar("rate")), is_weighted=True)
_SOFT = Fold(LOGSUMEXP, DISTANCE * scalar("rate") + COLUMN_OFFSET)
MAIN_KERNELS = {
    "Gaussian sums": _folded(_GAUSSIAN, "sqeuclidean"),
    "cityblock": _tiled("store", "cityblock"),
    "euclidean": _tiled("store", "euclidean"),
    "euclidean float64": _tiled("store", "euclidean", F64),
    "split product": _split("euclidean").kernel("store"),
    "split product long rows": _split("euclidean", 2000).kernel("store"),
    "prefilter": _prefilter(F32).prefilter,
    "product float64": _tiled("store", "euclidean", F64, product=True),
    "nearest": _tiled("nearest", "euclidean"),
    "gradient p=1": _backward("gradient", "cityblock"),
    "gradient p=2": _backward("gradient", "euclidean"),
}
_EUCLIDEAN = _formula("euclidean")
OTHER_KERNELS = {
    "product without tensor cores": _tiled("store", "euclidean", n_features=768, product=True),
    "cosine product": _split("cosine").kernel("store"),
    "pack": _split("euclidean").packers["x"].kernel,
    "pack float64": _prefilter(F64).pack.kernel,
    "confirm": _prefilter(F64).refine,
    "count": count_kernel(tile_loop(_EUCLIDEAN, F32, 128), is_weighted=False),
    "weighted count": count_kernel(tile_loop(_EUCLIDEAN, F32, 128), is_weighted=True),
    "centre": plain_kernel("centre", F64),
    "label sums": plain_kernel("label_sums", F32),
    "logsumexp": _folded(_SOFT),
    "maximum": _folded(Fold(MAX, DISTANCE), dtype=F64),
    "merge states": fold_kernels(_SOFT, F32).merge_states,
    "fold gradient": fold_kernels(_SOFT, F32).fold_gradient,
    "count within": _tiled("count_within", "euclidean"),
    "within": _tiled("within", "euclidean"),
    "unit rows": row_kernel(_bound("cosine").steps[0].expression, F32).kernel,
    "paired": paired_kernel(_formula("euclidean"), F32).kernel,
    "paired gradient": paired_rows_loop(pair_gradient(_EUCLIDEAN, "x", F32, True), F32).kernel,
    "hvp": summed_rows_loop(pair_hvp(_EUCLIDEAN, "y"), F32, "y").kernel,
    "jvp": pair_values_loop(pair_jvp(_EUCLIDEAN), F64).kernel,
    "ties": _backward("ties", "chebyshev"),
    "convert": typed_kernel("convert", Source="bool", Result="int32"),
    "convert short floats": typed_kernel("convert", Source="bfloat16", Result="float64"),
    "min_max": typed_kernel("min_max", Source="float16", Result="float32"),
    "min_max integers": typed_kernel("min_max", Source="uint64", Result="uint64"),
    "unfold": typed_kernel("unfold", Source="float64", Result="float32"),
    "equal short floats": typed_kernel("equal", A="float16", B="bfloat16"),
    "equal mixed": typed_kernel("equal", A="uint64", B="complex64"),
    **{name: plain_kernel(name, F32) for name in ("add_runs", "sort", "mirror", "probe", "update")},
}


def test_no_source_file_is_left_out():
    files = (resources.files("skdist_kernels.cuda") / "src").iterdir()
    names = {file.name for file in files if file.name.endswith(".cu")}
    assert names == {f"{kernel.name}.cu" for kernel in (MAIN_KERNELS | OTHER_KERNELS).values()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", MAIN_KERNELS)
def test_main_kernels_spill_no_register(name, architecture):
    assert spilled_bytes(compile_log(MAIN_KERNELS[name], architecture)) == 0


def _assert_compiled(launches):
    assert launches
    for kernel, _ in launches:
        if kernel.source not in _compiled:
            for architecture in ARCHITECTURES:
                # Optimising takes most of the time, and only the spills depend on it.
                compile_log(kernel, architecture, "--Ofast-compile=max")
            _compiled.add(kernel.source)


@pytest.mark.parametrize("name", OTHER_KERNELS)
def test_other_kernels_compile(name):
    _assert_compiled([(OTHER_KERNELS[name], 1)])


@for_each(ALL_CASES)
def test_the_kernels_of_every_metric_compile(emulated, case):
    # The dtypes take turns, as they differ only in an alias and the suffix of library functions.
    dtype = (F32, F64)[ALL_CASES.index(case) % 2]
    XA, XB, params = case.operands(2, 3, 5, dtype)
    emulated.launch = lambda kernel, n_blocks, _: emulated.launches.append((kernel, n_blocks))
    skdist.cdist(XA, XB, case.metric, dtype=dtype, device="cuda", **params)
    if case in PLAIN_CASES and METRICS[case.metric].differentiable:
        skdist.cdist_backward(1, XA, XB, case.metric, dtype=dtype, device="cuda", **params)
        # The sides take turns too, as their kernels differ only in the term.
        sides = [launch for launch in emulated.launches if launch[0].name == "gradient"]
        emulated.launches.remove(sides[PLAIN_CASES.index(case) % 2])
    _assert_compiled(emulated.launches)


def test_every_operation_compiles(emulated, dtype):
    def term(x, y):
        unary = (np.sqrt, np.log, np.log1p, np.exp, np.expm1, np.arctan, np.sin, np.cos, np.rint)
        binary = (np.power, np.fmod, np.minimum, np.maximum, np.logical_xor, np.not_equal)
        return sum(f(x) for f in (*unary, np.floor)) + sum(f(x, y) for f in binary) * -y

    metric = skdist.Metric(
        term, reduce="max", finish=lambda top: np.where(top < np.inf, top, np.nan)
    )
    skdist.pdist(np.ones((2, 1), dtype), metric, device="cuda")
    _assert_compiled(emulated.launches)
