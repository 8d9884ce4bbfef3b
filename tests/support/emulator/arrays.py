"""Stand-ins for CuPy and its arrays. As there, host and device arrays do not mix."""

import contextlib
import weakref

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# Only what CuPy has under the same name, with the same meaning.
_FUNCTIONS = {
    "ascontiguousarray",
    "broadcast_to",
    "cos",
    "full",
    "may_share_memory",
    "sin",
    "stack",
    "where",
    "zeros",
}
_METHODS = {
    "astype",
    "fill",
    "max",
    "min",
    "nonzero",
    "reshape",
    "sum",
    "swapaxes",
    "transpose",
    "view",
}
# These launch nothing, and so need no GPU to be selected.
_VIEWS = {
    "__getitem__",
    "broadcast_to",
    "may_share_memory",
    "reshape",
    "swapaxes",
    "transpose",
    "view",
}
_ATTRIBUTES = {
    "dtype",
    "flags",
    "item",
    "itemsize",
    "nbytes",
    "ndim",
    "shape",
    "size",
    "strides",
    "tolist",
}


class OutOfMemoryError(MemoryError):
    pass


class ArrayModule:
    """Allocates from ``capacity`` bytes, and notes the peak."""

    def __init__(self, gpu, capacity):
        self.gpu, self.capacity, self.used, self.peak = gpu, capacity, 0, 0
        self._owners = set()

    def __getattr__(self, name):
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        return lambda *args, **keywords: self.apply(getattr(np, name), *args, **keywords)

    def empty(self, shape, dtype):
        # All bits set is NaN or -1, so a value that is never written does not pass for right.
        array = self.apply(np.empty, shape, dtype)
        array.values.reshape(-1).view(np.uint8).fill(255)
        return array

    def asarray(self, host):
        assert host.dtype.isnative
        assert host.dtype.char in "?bBhHiIlLqQefdFD"
        return self._wrap(np.array(host))

    def from_dlpack(self, foreign):
        return DeviceArray(self, np.from_dlpack(foreign))

    def apply(self, function, *args, **keywords):
        assert self.gpu.is_selected() or function.__name__ in _VIEWS
        keywords = {name: self._unwrap(value) for name, value in keywords.items()}
        with np.errstate(all="ignore"):
            result = function(*self._unwrap(args), **keywords)
        if isinstance(result, tuple):
            return tuple(map(self._wrap, result))
        return self._wrap(np.asarray(result)) if hasattr(result, "dtype") else result

    def _unwrap(self, value):
        if isinstance(value, np.ndarray):
            raise TypeError("A host array was used on the device.")
        if isinstance(value, list | tuple):
            return type(value)(map(self._unwrap, value))
        return value.values if isinstance(value, DeviceArray) else value

    def _wrap(self, values):
        owner = values.base if isinstance(values.base, np.ndarray) else values
        if id(owner) not in self._owners:
            if self.used + owner.nbytes > self.capacity:
                raise OutOfMemoryError(f"Out of memory allocating {owner.nbytes} bytes.")
            self.used += owner.nbytes
            self.peak = max(self.peak, self.used)
            self._owners.add(id(owner))
            weakref.finalize(owner, self._release, id(owner), owner.nbytes)
        return DeviceArray(self, values)

    def _release(self, identity, size):
        self._owners.remove(identity)
        self.used -= size


class _Device(contextlib.ExitStack):
    def __init__(self, gpu):
        super().__init__()
        self.id, self._gpu = gpu.index, gpu

    def __enter__(self):
        self.enter_context(self._gpu.selected())


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, xp, values):
        self.xp, self.values = xp, values

    def __array__(self, *args, **keywords):
        raise TypeError("A device array was used on the host.")

    def __array_ufunc__(self, ufunc, method, *args, **keywords):
        return self.xp.apply(getattr(ufunc, method), *args, **keywords)

    def __array_function__(self, function, types, args, keywords):
        return getattr(self.xp, function.__name__)(*args, **keywords)

    def __getattr__(self, name):
        if name in _ATTRIBUTES:
            return getattr(self.values, name)
        if name not in _METHODS:
            raise AttributeError(name)
        method = getattr(self.values, name)
        return lambda *args, **keywords: self.xp.apply(method, *args, **keywords)

    def __dlpack_device__(self):
        return 2, self.xp.gpu.index

    @property
    def device(self):
        return _Device(self.xp.gpu)

    def __len__(self):
        return len(self.values)

    def __bool__(self):
        return bool(self.values)

    def __getitem__(self, key):
        return self.xp.apply(self.values.__getitem__, key)

    def __setitem__(self, key, value):
        self.xp.apply(self.values.__setitem__, key, value)

    def get(self):
        return self.values.copy()
