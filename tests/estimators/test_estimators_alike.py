"""What all the estimators promise alike, and ``linkage`` with them."""

import inspect
import io
import pickle
from unittest import mock

import numpy as np
import pytest
from sklearn import cluster, impute, neighbors
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator

import skdist
from gpus import put
from helpers import PublicUnpickler, assert_same_bits, rejected, run_python
from samples import normal
from skdist._fitted.rows import FittedRows

PEERS = {
    "KNeighborsClassifier": neighbors.KNeighborsClassifier,
    "KNeighborsRegressor": neighbors.KNeighborsRegressor,
    "KNNImputer": impute.KNNImputer,
    "DBSCAN": cluster.DBSCAN,
    "HDBSCAN": cluster.HDBSCAN,
    "AgglomerativeClustering": cluster.AgglomerativeClustering,
}
X = normal(80, 2) / 2
Y = (X[:, 0] > 0).astype(int)


@pytest.fixture(params=PEERS)
def model(request):
    return getattr(skdist, request.param)()


def answer(model, convert=np.asarray):
    """Return what a fitted estimator has to say about ``X``."""
    if hasattr(model, "labels_"):
        return model.labels_
    if hasattr(model, "predict"):
        return model.predict(convert(X))
    return model.transform(convert(np.where(X > 0.5, np.nan, X)))


def test_check_estimator(model):
    results = check_estimator(model, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


def test_the_arguments_and_defaults_begin_with_scikit_learns(model):
    ours = inspect.signature(type(model)).parameters
    theirs = inspect.signature(PEERS[type(model).__name__]).parameters
    assert list(ours)[: len(theirs)] == list(theirs)
    for name in theirs.keys() - {"copy"}:  # HDBSCAN's default for it depends on the version.
        assert ours[name].kind == theirs[name].kind
        assert repr(ours[name].default) == repr(theirs[name].default)


def test_the_methods_and_fitted_attributes_include_scikit_learns(model):
    peer = PEERS[type(model).__name__](**({"copy": True} if hasattr(model, "copy") else {}))
    public = {name for name in dir(peer.fit(X, Y)) if not name.startswith("_")} - {"radius"}
    assert not public - {*dir(model.fit(X, Y))}


def test_a_pickle_names_nothing_private(model):
    loaded = PublicUnpickler(io.BytesIO(pickle.dumps(model.fit(X, Y)))).load()
    assert_same_bits(answer(loaded), answer(model))


def test_a_fit_that_fails_early_or_at_its_very_end_changes_nothing(model):
    before = pickle.dumps(model.fit(X, Y))
    with rejected("2D"):
        model.fit(X[:, 0], Y)
    with (
        mock.patch.object(FittedRows, "_commit", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        model.fit(normal(50, 3), np.arange(50) % 3)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    "option", [{"dtype": int}, {"device": "gpu"}, {"n_jobs": 0}, {"working_memory": -1}], ids=str
)
def test_a_bad_option_is_named(model, option):
    with rejected(*option):
        model.set_params(**option).fit(X, Y)


def test_a_bar_appears_only_on_request(model, capsys):
    expected = answer(model.fit(X, Y))
    assert tuple(capsys.readouterr()) == ("", "")
    assert_same_bits(answer(model.set_params(progress=True).fit(X, Y)), expected)
    assert "100%|" in capsys.readouterr().err.rsplit("\r", 1)[-1]


def test_tensors_give_host_arrays(model):
    torch = pytest.importorskip("torch")
    expected = answer(clone(model).fit(X, Y))
    found = answer(model.fit(torch.tensor(X), torch.tensor(Y)), torch.tensor)
    assert type(found) is np.ndarray
    assert_same_bits(found, expected)


def test_a_gpu_gives_the_same_answer(model, gpu):
    expected = answer(clone(model).fit(X, Y))
    with mock.patch.object(gpu, "upload", side_effect=gpu.upload) as upload:
        np.testing.assert_allclose(answer(model.set_params(device="cuda").fit(X, Y)), expected)
    assert upload.called
    model.set_params(device="auto").fit(put(gpu, X), Y)
    np.testing.assert_allclose(answer(model, lambda rows: put(gpu, rows)), expected)


@pytest.mark.parametrize("name", ["ward", "complete"])
def test_linkage_on_a_gpu(gpu, name):
    expected = skdist.linkage(X, name)
    np.testing.assert_allclose(skdist.linkage(X, name, device="cuda"), expected)
    np.testing.assert_allclose(skdist.linkage(put(gpu, X), name), expected)
    np.testing.assert_allclose(skdist.linkage(put(gpu, skdist.pdist(X)), name), expected)


def test_ctrl_c_stops_ward_and_dbscan_and_the_next_call_works():
    run_python("""
        import os, signal, threading
        import skdist
        from helpers import assert_same_bits
        from samples import normal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        X = normal(100_000, 40)
        # On many cores the calls could end before the signal comes.
        model = skdist.DBSCAN(7, n_jobs=2)
        for call in (lambda rows: skdist.linkage(rows, "ward", n_jobs=2), model.fit_predict):
            expected = call(X[:1500])
            threading.Timer(0.4, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                call(X)
            except KeyboardInterrupt:
                assert_same_bits(call(X[:1500]), expected)
            else:
                raise AssertionError("The call ran to its end.")
    """)
