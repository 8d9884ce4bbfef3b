"""An input is never overwritten through a second handle that is passed as ``out``."""

import h5py
import numpy as np
import pytest
import zarr

import skdist
from costs import changed_costs
from helpers import assert_same_bits, rejected
from samples import normal

X = normal(4, 4)


@pytest.fixture(params=[0, 100], ids=["read by the block", "loaded whole"])
def any_size(request):
    with changed_costs(inputs={"max_loaded_values": request.param}):
        yield


def assert_refused(rows, out):
    for inputs in ((rows, X), (X, rows)):
        with rejected("shares memory", error=ValueError):
            skdist.cdist(*inputs, out=out)
    assert_same_bits(np.array(rows[...]), X)


def assert_written(rows, out):
    assert skdist.cdist(rows, X, out=out) is out
    assert_same_bits(np.array(out[...]), skdist.cdist(X, X))
    assert_same_bits(np.array(rows[...]), X)


def new_zarr(store, path):
    array = zarr.open_array(store, path=path, mode="a", shape=X.shape, dtype=X.dtype)
    array[...] = X
    return array


@pytest.mark.usefixtures("any_size")
def test_zarr_on_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out, other = new_zarr("data", "rows"), new_zarr("data", "other")
    for mode in ("r", "r+"):
        assert_refused(zarr.open_array("data", path="rows", mode=mode), out)
        assert_refused(zarr.open_array(str(tmp_path / "data" / "rows"), mode=mode), out)
    assert_written(other, out)


@pytest.mark.usefixtures("any_size")
def test_zarr_in_memory():
    store = zarr.storage.MemoryStore()
    out = new_zarr(store, "rows")
    assert_refused(zarr.open_array(store, path="rows", mode="r"), out)
    assert_written(new_zarr(zarr.storage.MemoryStore(), "rows"), out)


@pytest.mark.usefixtures("any_size")
def test_h5py(tmp_path):
    with h5py.File(tmp_path / "data", "w") as first, h5py.File(tmp_path / "data", "r+") as second:
        first["rows"], first["other"] = X, X
        first["link"] = first["rows"]
        assert_refused(first["rows"], second["rows"])
        assert_refused(first["rows"], second["link"])
        assert_written(first["rows"], second["other"])


def test_a_file_that_is_mapped_twice(tmp_path):
    np.save(tmp_path / "data.npy", np.vstack([X, X]))
    rows = np.load(tmp_path / "data.npy", mmap_mode="r")
    out = np.load(tmp_path / "data.npy", mmap_mode="r+")
    assert_refused(rows[:4], out[:4])
    assert_refused(np.asarray(rows)[:4], out[3:7])
    assert_refused(rows[4:], np.memmap(out.filename, X.dtype, "r+", out.offset + X.nbytes, (4, 4)))
    assert_written(rows[:4], np.load(tmp_path / "data.npy", mmap_mode="c")[:4])
    assert_written(rows[:4], out[4:])
