"""Fitted and batched search on a GPU finds what the CPU finds."""

import pickle

import numpy as np

import skdist
from gpus import get, put
from helpers import assert_same_bits
from samples import normal
from skdist._backends.cuda.resident import ResidentRows

X, Y = (normal(n, 5, seed=n, dtype=np.float32).round() for n in (9, 70))


def resident(model):
    return [each for each in model._prepared.derived.values() if isinstance(each, ResidentRows)]


def test_the_references_stay_on_the_gpu_and_out_of_the_pickle(gpu):
    model = skdist.NearestNeighbors(device="cuda").fit(Y[:50])
    (copy,) = resident(model)
    assert_same_bits(model.kneighbors(X), skdist.kneighbors(X, Y[:50]))
    assert resident(model) == [copy]
    model.partial_fit(Y[50:])
    assert_same_bits(get(gpu, model.kneighbors(put(gpu, X))), skdist.kneighbors(X, Y))
    assert_same_bits(model.kneighbors(), skdist.kneighbors(Y))
    assert not resident(pickle.loads(pickle.dumps(model)))


def test_a_transformer_keeps_a_copy_from_its_second_call(gpu):
    model = skdist.PairwiseDistanceTransformer(device="cuda").fit(Y)
    for n_copies in (0, 1, 1):
        np.testing.assert_allclose(model.transform(X), skdist.cdist(X, Y), rtol=1e-6)
        assert len(resident(model)) == n_copies


def test_a_mask(gpu):
    model, mask = skdist.NearestNeighbors(device="cuda").fit(Y), np.arange(70) < 30
    found = get(gpu, model.kneighbors(put(gpu, X), mask=mask))
    assert_same_bits(found, skdist.kneighbors(X, Y[:30]))


def test_a_radius_for_each_query(gpu):
    ours, cpus = (
        skdist.radius_neighbors(X, Y, np.arange(9) / 2, device=d) for d in ("cuda", "cpu")
    )
    assert_same_bits([ours.data, ours.indices, ours.indptr], [cpus.data, cpus.indices, cpus.indptr])


def test_a_batch(gpu):
    batch = X.reshape(3, 3, 5)
    found = get(gpu, skdist.kneighbors(put(gpu, batch), put(gpu, Y)))
    assert_same_bits(found, skdist.kneighbors(batch, Y))
