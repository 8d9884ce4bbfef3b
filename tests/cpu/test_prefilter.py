"""The prefilter changes the speed of a search, and never its result."""

import numpy as np
import pytest

import skdist
from costs import changed_costs
from helpers import assert_graph, assert_same_bits, sorted_neighbors
from routes import GUARDED, on_general_path
from samples import GEOMETRIES, awkward, normal
from skdist._backends.cpu.search.projection import Cube, Projection
from skdist._backends.cpu.search.quantizer import ScalarQuantizer
from skdist._utils.routes import RouteName, recorded_routes
from skdist_kernels.cpu.llvm.small_integers import CodeType
from structures import forced


@pytest.fixture(autouse=True)
def _with_few_queries():
    with changed_costs(search={"narrow_coded_values": 0, "coded_setup_pairs": 0}):
        yield


@pytest.mark.parametrize("metric", GUARDED)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_prefilter_never_changes_a_search(code_scans, geometry, metric, dtype):
    X, Y = awkward(geometry, 30, 1800, 17, dtype)
    distances, indices = sorted_neighbors(X, Y, metric=metric)
    found = on_general_path(skdist.kneighbors, X, Y, 7, metric=metric)
    assert_same_bits(found, [distances[:, :7], indices[:, :7]])
    assert code_scans
    radius = distances[0, 5]
    graph = skdist.radius_neighbors(X, Y, radius, metric=metric)
    assert_graph(graph, distances, indices, distances <= radius, len(Y))


@pytest.mark.parametrize("metric", GUARDED)
@pytest.mark.parametrize("d", [1, 33, 700])
def test_outliers_and_corners_do_not_overflow_the_prefilter(metric, d):
    rng = np.random.default_rng(0)
    X, Y = (rng.standard_normal((n, d)).astype(np.float32) for n in (30, 1100))
    X[::2], Y[5::97] = np.sign(X[::2]) * 1e6, np.sign(Y[5::97]) * 1e6
    Y[7], Y[8] = -X[0], X[0]
    distances, indices = sorted_neighbors(X, Y, metric=metric)
    found = on_general_path(skdist.kneighbors, X, Y, 3, metric=metric)
    assert_same_bits(found, [distances[:, :3], indices[:, :3]])


@pytest.mark.parametrize("metric", GUARDED)
def test_the_prefilter_rules_out_nearly_every_pair(code_scans, metric):
    X, Y = normal(40, 24) + 100, normal(20_000, 24, seed=1) + 100
    # Each thread starts its part without a bound, so the share that passes grows with their number.
    skdist.kneighbors(X, Y, 5, metric=metric, n_jobs=2)
    assert sum(n_pairs for _, n_pairs, _ in code_scans) >= 40 * 20_000
    assert sum(flagged for _, _, flagged in code_scans) < 0.01 * 40 * 20_000


def test_a_prefilter_that_cannot_tell_pairs_apart_is_dropped(code_scans):
    Y = normal(40_000, 8)
    Y[np.random.default_rng(0).random(len(Y)) < 0.5] += 1e9
    on_general_path(skdist.kneighbors, Y[:40], Y, 3, n_jobs=1, working_memory=4)
    assert 0 < sum(n_pairs for _, n_pairs, _ in code_scans) < 40 * len(Y) / 2
    assert code_scans[-1][0] == 16


def test_duplicates_do_not_pass_a_prefilter_once_the_list_is_full_of_them(code_scans):
    Y = normal(5, 24)[np.arange(20_000) % 5]
    on_general_path(skdist.kneighbors, Y[:40], Y, 5, n_jobs=1)
    assert sum(flagged for _, _, flagged in code_scans) < 0.01 * 40 * 20_000


@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
@pytest.mark.parametrize("d", [4, 8, 12, 16, 21, 64, 67])
def test_codes_on_the_edges_with_any_number_of_words(code_scans, metric, d):
    """Every product is then as large as it can be, and nearly equal rows have the largest sums."""
    rng = np.random.default_rng(0)
    rows = np.sign(rng.normal(size=(1530, d)) + 1.5) * rng.uniform(0.99, 1, (1530, d))
    X, Y = np.split(np.float32(rows), [30])
    distances, indices = sorted_neighbors(X, Y, metric=metric)
    found = on_general_path(skdist.kneighbors, X, Y, 3, metric=metric)
    assert_same_bits(found, [distances[:, :3], indices[:, :3]])
    assert code_scans


@pytest.mark.parametrize(("d", "has_codes"), [(20, False), (70, True)])
def test_long_lists_of_wide_rows_take_codes(d, has_codes):
    X, Y = normal(60, d), normal(3000, d, seed=1)
    with recorded_routes() as routes:
        found = on_general_path(skdist.kneighbors, X, Y, 20, n_jobs=1)
    assert (RouteName.SHARED_CODES in routes) == has_codes
    distances, indices = sorted_neighbors(X, Y)
    assert_same_bits(found, [distances[:, :20], indices[:, :20]])


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "cityblock"])
def test_the_codes_of_a_radius_search_suit_its_radius(code_scans, metric):
    """A short radius needs only coarse codes of a few axes, and a long one makes all useless."""
    X, Y = np.split(normal(9040, 40) * 0.9 ** np.arange(40), [40])
    distances, indices = sorted_neighbors(X, Y, metric=metric)
    short, long = distances[:, 0].min() * 1.01, np.median(distances)
    with changed_costs(search={"own_codes_payoff_factor": 0, "projected_value_ns": 0}):
        for radius in (short, long):
            code_scans.clear()
            graph = skdist.radius_neighbors(X, Y, radius, metric=metric, n_jobs=1)
            assert_graph(graph, distances, indices, distances <= radius, len(Y))
            n_scanned = sum(n_pairs for _, n_pairs, _ in code_scans)
            assert (n_scanned >= len(X) * len(Y)) == (radius == short)


@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
@pytest.mark.parametrize("route", ["CODES_8", "CODES_16", "SHARED_CODES"])
def test_rounding_errors_that_point_along_the_gap(route, metric):
    """On a diagonal line, the codes of two rows can be apart by all of their two errors more.

    The even rows lie on the corners of the grid, so half of the pieces have no error at all.
    """
    rng = np.random.default_rng(0)
    X, Y = (rng.uniform(-1, 1, (n, 1)).repeat(64, axis=1) for n in (1000, 2048))
    Y[::2] = np.sign(Y[::2])
    distances, indices = sorted_neighbors(X, Y, metric=metric)
    radii = distances[:, 8]
    with forced(RouteName[route]), recorded_routes() as routes:
        graph = skdist.radius_neighbors(X, Y, radii, metric=metric)
    assert RouteName[route] in routes
    assert_graph(graph, distances, indices, distances <= radii[:, None], len(Y))


def test_the_margin_of_projected_codes_covers_the_error_of_the_remainder():
    """Of rows within the span of the axes, the remainder is the root of a rounding error."""
    rows = normal(500, 3) @ normal(3, 40, seed=1)
    projection = Projection.principal(rows, Cube.around(rows), width=8)
    points = projection(rows)
    quantizer = ScalarQuantizer(CodeType(16, 2), rows.dtype, Cube.around(points), projection)
    code_gaps = skdist.pdist(points) * (quantizer.scale / projection.scale)
    excess = (code_gaps - skdist.pdist(rows) * quantizer.scale).max()
    remainders = points[:, -1] * (quantizer.scale / projection.scale)
    assert 0 < max(excess, np.ptp(remainders)) < quantizer.margin


@pytest.mark.parametrize(("n_rows", "n_features", "width"), [(1, 7, 2), (37, 40, 16), (70, 33, 18)])
def test_the_kernel_projects_as_the_trial_does(n_rows, n_features, width, dtype):
    sample = normal(200, n_features, dtype=dtype)
    projection = Projection.principal(sample, Cube.around(sample), width)
    rows = normal(2 * n_rows, n_features, dtype=dtype, seed=1)[::2]
    rows[::3, 1] = 1e30
    rows[1::7, 0] = -np.inf
    rows[2::9, 2] = np.nan
    found, expected = projection(rows), projection.by_numpy(rows)
    assert found.shape == (n_rows, width)
    np.testing.assert_allclose(found[:, :-1], expected[:, :-1], rtol=0, atol=1e-13)
    np.testing.assert_allclose(found[:, -1], expected[:, -1], rtol=0, atol=projection.error)
