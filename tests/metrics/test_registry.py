"""Every metric is known to the tests, and answers to all of its names."""

import pytest

import reference
from helpers import assert_same_bits, outputs
from registry import PLAIN_CASES, for_each
from samples import PAIRS, SAMPLED_PARAMETERS
from skdist._metrics import METRICS

PEER_ALIASES = {
    "euclidean": {"l2", "e", "eu", "euclid"},
    "sqeuclidean": {"sqe", "sqeuclid"},
    "cityblock": {"manhattan", "l1", "c", "cb", "cblock"},
    "chebyshev": {"ch", "cheb", "cheby", "chebychev"},
    "minkowski": {"m", "mi", "pnorm"},
    "seuclidean": {"s", "se"},
    "mahalanobis": {"mah", "mahal"},
    "cosine": {"cos"},
    "correlation": {"co"},
    "jensenshannon": {"js"},
    "hamming": {"h", "ha", "hamm", "matching"},
    "jaccard": {"j", "ja", "jacc"},
}


def test_every_metric_has_a_reference_and_every_reference_a_metric():
    assert set(METRICS) == set(reference.DEFINITIONS)


@pytest.mark.parametrize("name", METRICS)
def test_record_matches_its_reference(name):
    record = METRICS[name]
    assert record.name == name
    assert record.definition
    assert set(record.parameters) == set(reference.parameter_names(name))
    # Categorical columns need a frame of their own, not a sample value.
    assert set(record.parameters) <= {*SAMPLED_PARAMETERS, "categorical", "ordinal"}
    assert set(record.aliases) >= PEER_ALIASES.get(name, set())


@for_each(PLAIN_CASES)
def test_symmetric_flag_is_true_of_the_definition(case):
    X, _, params = case.operands(*PAIRS)
    exact = reference.distances(X, X, case.metric, **params)
    assert METRICS[case.metric].symmetric == (abs(exact - exact.T).max() < 1e-15)


@for_each(PLAIN_CASES)
def test_aliases_in_any_letter_case(case):
    XA, XB, params = case.operands(*PAIRS)
    for function in ("cdist", "pairwise_distances", "transformer"):
        expected = outputs(function, XA, XB, case.metric, **params)
        for alias in (case.metric, *METRICS[case.metric].aliases):
            for spelling in (alias, alias.upper(), alias.title()):
                assert_same_bits(outputs(function, XA, XB, spelling, **params), expected)
