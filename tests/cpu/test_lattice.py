"""The guarded form for whole numbers, and for whole numbers over one denominator."""

import numpy as np
import pytest

import skdist
from costs import changed_costs
from helpers import assert_same_bits
from reference import assert_accurate
from routes import lattice_form, on_fast_path, on_general_path
from samples import GEOMETRIES, awkward

METRICS = ["euclidean", "sqeuclidean", "cosine"]
every_metric = pytest.mark.parametrize("metric", METRICS)


@pytest.fixture(autouse=True)
def on_any_cpu():
    with changed_costs(forms={"lattice_needs_fast_shorts": False}):
        yield


def pixels(n, d, seed=0):
    """Five clusters, which are too tight for the expanded form."""
    rng = np.random.default_rng(seed)
    return rng.choice(rng.integers(20, 236, (5, d)), n) + rng.integers(-12, 13, (n, d))


def share_flagged(runs):
    _, pairs, flagged = zip(*(run for run in runs if run[0] == "lattice"))
    return sum(flagged) / sum(pairs)


@every_metric
@pytest.mark.parametrize("denominator", [1, 10, 16, 255])
def test_rows_on_a_lattice_take_its_route(tile_runs, metric, denominator, dtype):
    XA, XB = np.split(pixels(1100, 121).astype(dtype) / denominator, [530])
    found = on_fast_path(skdist.cdist, XA, XB, metric, n_jobs=1)
    assert {kind for kind, _, _ in tile_runs} == {"lattice"}
    assert share_flagged(tile_runs) == 0
    assert_accurate(found[-40:], XA[-40:], XB, metric)
    assert_same_bits(on_general_path(skdist.cdist, XA, XB, metric), found)


@pytest.mark.parametrize(
    ("spoil", "options"),
    [
        (lambda X: X * np.pi, {}),
        (lambda X: X * 1000, {}),
        (lambda X: X, {"method": "direct"}),
        (lambda X: X, {"metric": "correlation"}),
    ],
    ids=["off the lattice", "too large", "direct", "prepared"],
)
def test_other_calls_do_not(tile_runs, spoil, options):
    XA, XB = np.split(spoil(pixels(1100, 121).astype(np.float32)), [530])
    skdist.cdist(XA, XB, **options)
    assert tile_runs[-1][0] != "lattice"


@every_metric
@pytest.mark.parametrize("denominator", [1, 255])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_guard_keeps_the_promise_on_any_rows(geometry, denominator, metric, dtype):
    XA, XB = awkward(geometry, 37, 45, 71, dtype)
    with lattice_form(denominator):
        assert_accurate(skdist.cdist(XA, XB, metric), XA, XB, metric)


@every_metric
@pytest.mark.parametrize("denominator", [1, 255])
def test_moves_of_every_size_along_the_line_between_two_rows(denominator, metric, dtype):
    rng, eps = np.random.default_rng(0), np.finfo(dtype).eps
    signs = rng.choice([-1, 1], 33)
    steps = np.geomspace(1, 60, 150).round()[:, None] * signs
    moves = rng.permutation(np.geomspace(eps, 1e5 * eps, 150))[:, None] * signs
    XA, XB = (((100 + side * (steps + moves)) / denominator).astype(dtype) for side in (1, -1))
    XA = np.vstack([XA, XB[::-1] * dtype(1 + 2 * eps)])
    with lattice_form(denominator) as runs:
        assert_accurate(skdist.cdist(XA, XB, metric), XA, XB, metric)
    assert 0.05 < share_flagged(runs) < 0.95


@every_metric
@pytest.mark.parametrize("d", [7, 33, 2500])
def test_sums_of_every_size_up_to_overflow(d, metric, dtype):
    rng = np.random.default_rng(0)
    far = np.geomspace(1, 2**17 / d**0.5, 60).round()[:, None] * rng.choice([-1, 1], (60, 1))
    XA, XB = (far + rng.integers(-40, 41, (2, 60, d))).astype(dtype)
    with lattice_form(1) as runs:
        found = skdist.cdist(XA, XB, metric)
    assert_accurate(found, XA, XB, metric)
    assert 0 < share_flagged(runs) < 1
    if metric == "sqeuclidean":
        exact = ((np.int64(XA)[:, None] - np.int64(XB)) ** 2).sum(axis=2)
        promised = exact < (2**22 if dtype == np.float32 else 2**51)
        assert (found == exact)[promised].all()


def test_nearly_parallel_rows_of_every_length(dtype):
    rng = np.random.default_rng(0)
    lengths = np.geomspace(2, 4000, 200)[:, None]
    XA, XB = np.rint(lengths * rng.uniform(0.5, 1, 24) + rng.normal(size=(2, 200, 24)))
    with lattice_form(1) as runs:
        found = skdist.cdist(XA, XB, "cosine", dtype=dtype)
    assert_accurate(found, XA, XB, "cosine")
    assert 0.05 < share_flagged(runs) < 0.95


@pytest.mark.parametrize("metric", METRICS[:2])
def test_an_offset_costs_nothing(metric, dtype):
    XA, XB = np.split(pixels(90, 40).astype(dtype), [37])
    with lattice_form(1) as runs:
        assert_same_bits(skdist.cdist(XA + 10**7, XB + 10**7, metric), skdist.cdist(XA, XB, metric))
    assert share_flagged(runs) == 0


@pytest.mark.parametrize("offset", [2**10, 2**15, 2**25])
def test_angles_between_long_rows_far_from_the_origin(offset, dtype):
    rng = np.random.default_rng(0)
    rows = offset + rng.integers(200, size=(2, 60, 1)) + rng.integers(9, size=(2, 60, 4))
    XA, XB = rows.repeat(256, axis=2).astype(dtype)
    with lattice_form(1) as runs:
        assert_accurate(skdist.cdist(XA, XB, "cosine"), XA, XB, "cosine")
    if dtype == np.float64:
        assert (share_flagged(runs) == 1) == (offset > 2**16)


@every_metric
def test_rows_off_the_lattice_spoil_their_own_pairs_alone(metric, dtype):
    XA, XB = pixels(80, 31).astype(dtype).reshape(2, 40, 31)
    XA[0, 3] = XB[0, 5] = np.nan
    XA[1, 2] = XB[1, 7] = np.inf
    XA[2] = XB[2] = XA[3] = 0
    XA[3, 0], XB[3, 0] = np.finfo(dtype).tiny * 4, 0.5
    with lattice_form(1) as runs:
        found = skdist.cdist(XA, XB, metric)
    direct = skdist.cdist(XA, XB, metric, method="direct")
    assert_same_bits([found[:2], found[:, :4]], [direct[:2], direct[:, :4]])
    assert_accurate(found[2:, 2:], XA[2:], XB[2:], metric)
    assert runs[-1][2] <= 40**2 - 36**2


def test_zero_rows_under_scikit_learns_conventions(dtype):
    X = pixels(30, 31).astype(dtype)
    X[:2] = 0
    with lattice_form(1):
        found = skdist.pairwise_distances(X, metric="cosine")
    assert not found[:2, :2].any()
    assert (found[:2, 2:] == 1).all()


@every_metric
@pytest.mark.parametrize("denominator", [1, 255])
def test_it_repeats_to_the_bit(denominator, metric, dtype):
    X = pixels(602, 41).astype(dtype).reshape(2, 301, 41) / denominator
    X[:, 7] = X[:, 200]
    X[:, 9] += 0.001
    with lattice_form(denominator) as runs:
        whole = skdist.cdist(X, X, metric)
        cut = skdist.cdist(np.asfortranarray(X), X.copy(), metric, n_jobs=3, working_memory=0.05)
        condensed = skdist.pdist(X[1], metric, n_jobs=2)
        chunks = list(skdist.pairwise_distances_chunked(X[1], metric=metric, working_memory=0.02))
    assert share_flagged(runs) < 0.05
    assert_same_bits(whole, whole.transpose(0, 2, 1))
    assert_same_bits(cut, whole)
    assert_same_bits(condensed, whole[1][np.triu_indices(301, 1)])
    assert_same_bits(np.vstack(chunks), whole[1])
    assert not whole.diagonal(axis1=1, axis2=2).any()
    assert not whole[:, 7, 200].any()


def test_the_largest_squared_distance_that_is_promised_exact():
    """One norm is too large for exact float32 sums, which would round 2²² − 1 up to 2²²."""
    difference = np.array([2047, 63, 11, 2] + [0] * 28)
    assert (difference**2).sum() == 2**22 - 1
    rng = np.random.default_rng(0)
    XB = rng.integers(-50, 50, (100, 32))
    XB[:, 0] = rng.integers(2300, 2800, 100)
    XA = XB + difference
    XB = np.vstack([XB, -XB])
    with lattice_form(1):
        found = skdist.cdist(XA, XB, "sqeuclidean", dtype=np.float32)
    assert (found.diagonal() == 2**22 - 1).all()


def test_the_bound_on_what_the_lengths_do_to_cosine():
    """Check the inequality behind the guard of cosine, in NumPy's own float32 arithmetic."""
    rng = np.random.default_rng(0)
    a2, b2 = np.rint(2 ** rng.uniform(20, 30, (2, 200_000)))
    a, b = np.sqrt(a2), np.sqrt(b2)
    gap = (np.sqrt(np.float32(a2)) - np.sqrt(np.float32(b2))) ** 2
    # The rounding of S, which is at least the gap, is not simulated and counts in full.
    moved = (abs(gap - (a - b) ** 2) / 2**-24 + (a - b) ** 2) / (2 * a * b)
    w2 = (a - b) ** 2 / (a * b)
    used = moved / np.sqrt(18 * w2 + 12.5 * w2**2 + 1e-12)
    assert 0.7 < used.max() <= 1


@every_metric
@pytest.mark.parametrize("stored", ["u1", "i1", "u2", "i2"])
def test_rows_of_a_dtypes_lowest_and_highest_values(stored, metric, dtype):
    info = np.iinfo(stored)
    rng = np.random.default_rng(0)
    X = rng.choice([info.min, info.min + 1, info.max], (30, 1500)).astype(stored)
    X[0], X[1] = info.min + 1, info.max
    X[2:8, 3:] = X[8, 3:]
    with lattice_form(1):
        found = skdist.cdist(X[:12], X, metric, dtype=dtype)
    assert_accurate(found, X[:12].astype(dtype), X.astype(dtype), metric)
