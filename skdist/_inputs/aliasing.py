"""Whether two handles lead to the same values on disk, so that writing one changes the other."""

from __future__ import annotations

import mmap
import os
from typing import NamedTuple

import numpy as np

from skdist._inputs.types import StoredArray
from skdist._utils.options import is_instance

_INNER_STORE_ATTRIBUTES = ("_store", "_mutable_mapping", "_store_dict", "root")
"""Where the stores of zarr 2 and 3 keep a wrapped store, or their dict of chunks.

zarr has no public way to ask. If an attribute goes, the stores themselves are compared.
"""


class _FileRange(NamedTuple):
    """The bytes of a file between which the values of a memory-mapped array lie."""

    path: str
    start: int
    stop: int
    is_copy_on_write: bool


def _address_range(array: np.ndarray) -> tuple[int, int]:
    """Return the lowest address of an array's values, and the one just after the highest.

    NumPy's own ``byte_bounds`` has no name that versions 1.26 and 2 share.
    """
    extents = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    lowest = array.ctypes.data + sum(extent for extent in extents if extent < 0)
    highest = array.ctypes.data + sum(extent for extent in extents if extent > 0)
    return lowest, highest + array.itemsize


def _mapped_range(array: np.ndarray) -> _FileRange | None:
    """Return the range of a ``np.memmap`` or of any view of one, and None for other arrays."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    is_mapped = isinstance(whole.base, mmap.mmap)
    if not (is_mapped and isinstance(whole, np.memmap) and whole.filename and array.size):
        return None
    # A view inherits the `offset` of the whole map, so its own follows from the addresses.
    address_of_file = whole.ctypes.data - whole.offset
    first_address, stop_address = _address_range(array)
    return _FileRange(
        path=whole.filename,
        start=first_address - address_of_file,
        stop=stop_address - address_of_file,
        is_copy_on_write=whole.mode == "c",
    )


def overwrites_mapped_file(out: np.ndarray, array: np.ndarray) -> bool:
    """Return whether writing ``out`` would change ``array`` through a file that both map.

    Two maps of one file have different addresses, so ``np.shares_memory`` misses this case.
    """
    written = _mapped_range(out)
    if written is None or written.is_copy_on_write:
        return False
    read = _mapped_range(array)
    if read is None or read.stop <= written.start or written.stop <= read.start:
        return False
    try:
        return os.path.samefile(written.path, read.path)
    except OSError:  # A file can be deleted while it is mapped.
        return written.path == read.path


def _innermost_store(store: object) -> object:
    """Look through zarr's caches and wrappers, down to a store with a path or a dict of chunks."""
    for attribute in _INNER_STORE_ATTRIBUTES:
        inner = getattr(store, attribute, None)
        if inner is not None and not isinstance(inner, str | os.PathLike):
            return _innermost_store(inner)
    return store


def _store_location(store: object) -> str | None:
    """Return the folder or the URL of an innermost store, or None if it has neither."""
    folder = getattr(store, "root", None) or getattr(store, "path", None)  # zarr 3, or else 2.
    if not isinstance(folder, str | os.PathLike):
        return None
    file_system = getattr(store, "fs", None)
    if file_system is None:
        return os.fspath(folder)
    # The store belongs to fsspec. A remote one keeps its protocol, and a local one loses it, so
    # that it gets the same name as zarr's own store of that folder.
    return file_system.unstrip_protocol(folder).removeprefix("file://")


def _zarr_location(array: StoredArray) -> str | None:
    """Return a name that all handles on one zarr array share, or None for an unknown store."""
    # With consolidated metadata, the `store` of zarr 2 holds nothing but that metadata.
    attribute = "chunk_store" if hasattr(array, "chunk_store") else "store"
    store = _innermost_store(getattr(array, attribute))
    path_in_store = getattr(array, "path", "")
    if isinstance(store, dict):
        return f"memory at {id(store)}/{path_in_store}"
    folder = _store_location(store)
    if folder is None:
        return None
    # Two handles may split one path differently between the store and the array.
    return os.path.realpath(os.path.join(folder, path_in_store))


def is_same_stored_array(first: StoredArray, second: StoredArray) -> bool:
    """Return whether two handles, perhaps opened in different modes, lead to one array."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    # zarr's own equality depends on the mode and on how the path was split, and it takes two
    # stores in memory for one if their contents are equal.
    if is_instance(first, "zarr", "Array"):
        location = _zarr_location(first)
        if location is not None:
            return location == _zarr_location(second)
    # Two h5py handles on one dataset compare equal. Other libraries may compare the values.
    return (first == second) is True
