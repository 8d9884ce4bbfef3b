"""Kernels for other vector units. LLVM splits a wide vector, so any shape runs on any CPU."""

import pytest

from helpers import run_python
from skdist_kernels.cpu.llvm.target import describe


@pytest.mark.parametrize(
    ("triple", "features", "shape"),
    [
        ("x86_64-unknown-linux-gnu", "", (16, 16, False)),
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,-avx512f", (32, 16, False)),
        ("x86_64-pc-windows-msvc", "+avx,+avx512f", (64, 32, False)),
        ("x86_64-unknown-linux-gnu", "+avx,+avx512f,+avx512vpopcntdq", (64, 32, True)),
        ("arm64-apple-darwin", "+neon", (16, 32, False)),
    ],
)
def test_the_shape_follows_the_features(triple, features, shape):
    target = describe(triple, "some", features)
    assert (target.vector_bytes, target.registers, target.counts_words) == shape


@pytest.mark.parametrize(
    ("platform", "environment"),
    [
        ("('x86_64', 'wide', '+avx512f,+avx512vpopcntdq')", {}),
        ("('aarch64', 'narrow', '+neon')", {}),
        ("target.platform()", {"NUMBA_CPU_NAME": "generic"}),
    ],
    ids=["avx512", "neon", "generic"],
)
def test_another_vector_unit(platform, environment):
    run_python(
        f"""
        import numpy as np
        from skdist_kernels.cpu.search import codes
        from skdist_kernels.cpu.llvm import target

        chosen = target.describe(*{platform})
        assert chosen.vector_bytes == 16 or "wide" in chosen.name
        if "narrow" in chosen.name:  # NEON sums small integers in a form of its own.
            codes.platform = lambda: {platform}
        import sys

        import skdist
        from helpers import assert_same_bits, sorted_neighbors
        from reference import assert_accurate
        from routes import lattice_form
        from samples import rows

        for name, module in list(sys.modules.items()):
            if name.startswith("skdist") and hasattr(module, "current_target"):
                module.current_target = lambda: chosen

        for metric, dtype, params in [
            ("euclidean", np.float32, {{}}),
            ("chebyshev", np.float64, {{}}),
            ("minkowski", np.float32, {{"p": 2.7}}),
            ("jaccard", np.float64, {{}}),
        ]:
            X, Y = rows(metric, 29, 77, dtype), rows(metric, 71, 77, dtype, seed=1)
            tiled = skdist.cdist(X, Y, metric, **params)
            assert_accurate(tiled, X, Y, metric, **params)
            assert_same_bits(skdist.cdist(X[:1], Y, metric, **params), tiled[:1])
            assert_accurate(skdist.pdist(Y, metric, **params), Y, None, metric, **params)

        X = np.random.default_rng(0).integers(256, size=(71, 77)) / 255
        with lattice_form(255) as runs:
            assert_accurate(skdist.cdist(X[:29], X[29:], "cosine"), X[:29], X[29:], "cosine")
        assert not any(flagged for _, _, flagged in runs)

        X, Y = (rows("euclidean", n, 33, np.float32, seed=n) for n in (1000, 1100))
        assert_accurate(skdist.cdist(X, Y)[-20:], X[-20:], Y)
        distances, indices = sorted_neighbors(X, Y)
        assert_same_bits(skdist.kneighbors(X, Y, 4), [distances[:, :4], indices[:, :4]])
        assert_same_bits(skdist.pairwise_reduce(X, Y, "min", method="direct"), distances[:, 0])
        """,
        **environment,
    )
