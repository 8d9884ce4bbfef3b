"""A program loads only the modules and the kernels that its calls run."""

import json

import pytest

from helpers import run_python


def test_a_small_cdist_imports_no_engine_and_no_peer():
    loaded = run_python("""
        import sys
        import skdist

        skdist.cdist([[0.0, 1.0]], [[2.0, 3.0]])
        print(*sys.modules)
    """).split()
    assert "skdist._backends.cpu.fast_path" in loaded
    unneeded = (
        "skdist._ops",
        "skdist._backends.dispatch",
        "skdist._backends.cpu.engine",
        "skdist._backends.cpu.backward",
        "skdist._backends.cpu.search",
        "skdist._backends.cuda",
        "skdist_kernels.cuda",
        "skdist_kernels.cpu.search",
        "skdist_kernels.cpu.sparse",
        "skdist_kernels.cpu.gradients.backward_loop",
        "sklearn",
        "scipy.sparse",
        "joblib",
    )
    assert not [name for name in loaded if name.startswith(unneeded)]


def test_every_public_name_can_be_the_first_that_is_used():
    run_python("""
        from skdist import *
        import skdist

        assert all(name in globals() for name in skdist.__all__)
        assert not hasattr(skdist, "kneighbours")
    """)


_WATCH_KERNELS = """
    import json
    import numpy as np
    import skdist
    from skdist_kernels.cpu.llvm import compile

    load, loaded, run = compile._loaded, {}, set()

    def watched(name, *arguments):
        kernel = load(name, *arguments)
        loaded[name] = compile._bodies[name].__qualname__
        return lambda *given: run.add(name) or kernel(*given)

    compile._loaded = watched
    X = np.random.default_rng(0).random((30, 4))
"""


def test_a_small_call_compiles_only_kernels_that_it_runs():
    calls = [
        "skdist.cdist(X[:2], X[:3])",
        "skdist.pdist(X, 'cityblock')",
        "skdist.pairwise_distances(X, metric='cosine')",
        "skdist.paired_distances(X, X, metric='chebyshev')",
        "skdist.kneighbors(X, X, 3, metric='sqeuclidean')",
        "skdist.radius_neighbors(X, X, 0.3)",
        "skdist.pdist_backward(np.ones(435), X)",
        "skdist.equal(X, X)",
    ]
    output = run_python(f"""{_WATCH_KERNELS}
    idle = {{}}
    for call in {calls}:
        eval(call)
        idle[call] = [loaded[name] for name in loaded.keys() - run]
    print(json.dumps([len(loaded), idle]))
    """)
    n_loaded, idle = json.loads(output)
    assert n_loaded >= len(calls)
    assert idle == {call: [] for call in calls}


@pytest.mark.parametrize("shape", [(30, 4), (5000, 3), (5000, 40)])
def test_fit_compiles_what_kneighbors_needs_and_no_radius_search(shape):
    output = run_python(f"""{_WATCH_KERNELS}
    X = np.random.default_rng(0).random({shape}, dtype=np.float32)
    model = skdist.NearestNeighbors().fit(X)
    counts = [len(loaded)]
    model.kneighbors(X[:1])
    model.kneighbors(X[:20])
    counts.append(len(loaded))
    model.radius_neighbors(X[:20], 0.1)
    print(json.dumps([*counts, len(loaded)]))
    """)
    after_fit, after_nearest, after_radius = json.loads(output)
    assert 0 < after_fit == after_nearest < after_radius
