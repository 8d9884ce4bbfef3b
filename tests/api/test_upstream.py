"""SciPy's and scikit-learn's own installed tests pass with skdist swapped in."""

import json
import re

import pytest

from helpers import run_python

# peer: {a regular expression for the start of a test's name: why it fails}
DIFFERENCES = {
    "scipy": {
        r"test_[cp]dist_calling_conventions\[jensenshannon": "a negative entry is an error",
        r"test_gh_17703": "dice takes any non-zero count as true",
    },
    "sklearn": {
        r"test_pairwise_distances_for_sparse_data": "sparse input works with every metric",
        r"test_pairwise_boolean_distance": "non-zero is true, so no conversion is warned of",
        r"test_pairwise_precomputed\[pairwise_distances": "a result never is its input",
        r"test_pairwise_distances_chunked\[": "a precomputed chunk never is its input",
    },
    "neighbors": {
        r".*DM_euclidean": "a DistanceMetric object is not taken; its name is",
        r"test_auto_algorithm": "it reads a private attribute",
        r"test_unsupervised_inputs": "scikit-learn's estimators are fitted only on their own kind",
        r"test_neighbors_metrics\[\w+-(bray|canb|haver|mahal|mink|seuc)": "no algorithm refuses",
        r"test_\w+_brute_backend\[\w+-mahalanobis": "a VI that gives no distance is an error",
        r"test_k_and_radius_neighbors_duplicates": "a tie goes to the lower index",
        r"test_(nearest_neighbors_validate_params|precomputed_sparse_invalid)": "other wording",
    },
    "silhouette": {},
    "pairwise": {
        r"test_pairwise_precomputed\[pairwise_kernels": "a result never is its input",
        r"test_euclidean_distances_with_norms": "wrong norms do not give wrong distances",
        r"test_euclidean_distances_extreme_values\[1000000-float32": "over 10,000 features",
        r"test_nan_euclidean_distances_infinite_values": "the message names the argument",
        r"test_paired_cosine_distances": "a zero row is at 1 from any other, and not at 0.5",
    },
    "knn": {
        r".*DM_euclidean": "a DistanceMetric object is not taken; its name is",
        r"test_neighbors_minkowski_semimetric_algo_(warn|error)": "any algorithm takes p below 1",
        r"test_(neighbors_validate_parameters|predict_sparse_ball_kd_tree)": "sparse rows work",
        r"test_KNeighborsClassifier_raise_on_all_zero_weights": "other wording",
    },
    "imputer": {},
    "dbscan": {},
    "hdbscan": {
        r"test_hdbscan_algorithms\[\w+-(kd|ball)_tree": "no algorithm refuses a metric",
        r"test_hdbscan_(precomputed_non_brute|\w+_invalid_(metric|algorithm))": "the same",
        r"test_hdbscan_sparse\[": "no algorithm refuses sparse rows",
        r"test_hdbscan_(distance_matrix|precomputed_dense_nan)": "other wording",
        r"test_hdbscan_default_copy_warning": "the input is never changed",
        r"test_labelling_distinct": "it reads a private attribute",
    },
    "agglomerative": {},
    "linkage": {},
}
# Well under today's counts, and far above what a broken selection would leave.
MIN_PASSES = {"scipy": 250, "sklearn": 80, "pairwise": 100, "neighbors": 200, "silhouette": 25}
MIN_PASSES |= {"knn": 150, "imputer": 35, "dbscan": 20, "hdbscan": 80, "agglomerative": 30}
MIN_PASSES |= {"linkage": 60}


@pytest.mark.parametrize("peer", DIFFERENCES)
def test_only_the_listed_differences(peer):
    output = run_python(
        f"import json, upstream; print(); print(json.dumps(upstream.run({peer!r})))",
        PYTEST_ADDOPTS=None,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    report = json.loads(output.splitlines()[-1])
    unexplained = [
        f"{name}\n{traceback}"
        for name, traceback in report["failures"].items()
        if not any(re.match(pattern, name) for pattern in DIFFERENCES[peer])
    ]
    assert not unexplained, "\n\n".join(unexplained)
    outdated = [
        pattern
        for pattern in DIFFERENCES[peer]
        if not any(re.match(pattern, name) for name in report["failures"])
    ]
    assert not outdated

    # The swap took effect: every function was reached, by tests that went on to pass.
    assert all(report["calls"].values()), report["calls"]
    assert len(report["passed"]) >= MIN_PASSES[peer]
