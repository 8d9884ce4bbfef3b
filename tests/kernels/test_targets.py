"""Kernels for other vector units. LLVM splits a wide vector, so any shape runs on any CPU."""

import pytest

from helpers import rejected, run_python
from skdist_kernels.cpu.llvm.target import describe_cpu, vector_unit_of

LINUX = "x86_64-unknown-linux-gnu"
V2 = {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
V3 = V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
V4 = V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@pytest.mark.parametrize(
    ("triple", "name", "features", "shape"),
    [
        (LINUX, "generic", "", (16, 16, False)),
        (LINUX, None, "+avx,+avx2,-avx512f", (32, 16, False)),
        ("x86_64-pc-windows-msvc", None, "+avx,+avx512f", (64, 32, False)),
        (LINUX, None, "+avx,+avx512f,+avx512vpopcntdq", (64, 32, True)),
        ("arm64-apple-darwin", None, "+neon", (16, 32, False)),
        (LINUX, None, None, (64, 32, False)),
        (LINUX, "x86-64-v2", None, (16, 16, False)),
        (LINUX, "x86-64-v3", None, (32, 16, False)),
        (LINUX, "x86-64-v3", "", (32, 16, False)),
        (LINUX, "x86-64-v4", "", (64, 32, False)),
    ],
)
def test_the_shape_follows_the_features(triple, name, features, shape):
    target = vector_unit_of(describe_cpu(triple, V4, name, features))
    assert (target.vector_bytes, target.registers, target.counts_words) == shape


def test_cpus_that_differ_only_in_unused_features_share_their_kernels():
    zen = describe_cpu(LINUX, V3 | {"sha", "clzero", "sse4a"}, None, None)
    haswell = describe_cpu(LINUX, V3 | {"rtm", "invpcid"}, None, None)
    assert zen == haswell == describe_cpu(LINUX, V4, "x86-64-v3", None)
    assert zen != describe_cpu(LINUX, V3 | {"avxvnni"}, None, None)


def test_a_level_that_the_cpu_lacks_is_refused():
    with rejected("x86-64-v4", "avx512f", error=RuntimeError):
        describe_cpu(LINUX, V3, "x86-64-v4", None)
    with rejected("x86-64-v3", "aarch64", error=RuntimeError):
        describe_cpu("aarch64-unknown-linux-gnu", {"neon"}, "x86-64-v3", None)


@pytest.mark.parametrize(
    ("cpu", "environment"),
    [
        ("target.Cpu('x86_64', ('avx512f', 'avx512vpopcntdq'))", {}),
        ("target.Cpu('aarch64', ())", {}),
        ("target.current_cpu()", {"NUMBA_CPU_NAME": "generic"}),
    ],
    ids=["avx512", "neon", "generic"],
)
def test_another_vector_unit(cpu, environment):
    run_python(
        f"""
        import numpy as np
        from skdist_kernels.cpu.llvm import small_integers, target

        cpu = {cpu}
        chosen = target.vector_unit_of(cpu)
        assert chosen.vector_bytes == 16 or "avx512f" in cpu.features
        if not cpu.is_x86:  # NEON sums small integers in a form of its own.
            small_integers.current_cpu = lambda: cpu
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
