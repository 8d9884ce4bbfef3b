"""Stand-ins for CuPy and its arrays, as strict as the real ones.

Host and device arrays do not mix, arithmetic flushes float32 subnormals, a copy from or to pinned
memory ends as late as it may, and ``may_share_memory`` knows only of views of one allocation.
"""

from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from emulator.runtime import Cuda, is_pinned, memory_at
from emulator.streams import RaceError

# These are the functions and methods that CuPy has under the same name, with the same meaning.
_FUNCTIONS = {
    *("arange", "ascontiguousarray", "broadcast_to", "cos", "full", "full_like", "ones_like"),
    *("put_along_axis", "sin", "stack", "take_along_axis", "where", "zeros"),
}
_METHODS = {
    *("all", "any", "astype", "clip", "fill", "max", "mean", "min", "reshape", "sum"),
    *("swapaxes", "transpose", "view"),
}
_ATTRIBUTES = {"dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"}
_VIEWS = {"__getitem__", "broadcast_to", "reshape", "swapaxes", "transpose", "view"}
_COPIES = {"__setitem__", "ascontiguousarray", "fill", "full", "stack", "where", "zeros"}


def _flushed(values):
    if getattr(values, "dtype", None) != np.float32:
        return values
    return np.where(abs(values) < np.finfo(np.float32).tiny, values * 0, values)


def _device_arrays(value):
    if isinstance(value, np.ndarray):
        raise TypeError("A host array was used on the device.")
    if isinstance(value, list | tuple):
        return [array for each in value for array in _device_arrays(each)]
    return [value] if isinstance(value, DeviceArray) else []


def _unwrap(value, convert):
    if isinstance(value, list | tuple):
        return type(value)(_unwrap(each, convert) for each in value)
    return convert(value.values) if isinstance(value, DeviceArray) else value


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, shape, dtype, memptr, strides=None):
        self.memory, self.xp = memptr.mem, memptr.mem.cuda.xp
        offset = memptr.ptr - self.memory.ptr
        if 0 in shape:
            self.values = np.empty(shape, dtype)
        else:
            self.values = np.ndarray(shape, dtype, self.memory.bytes, offset, strides)

    @property
    def data(self):
        return SimpleNamespace(mem=self.memory, ptr=self.values.ctypes.data)

    @property
    def device(self):
        return self.xp.cuda.Device(self.xp.cuda.index)

    def __array__(self, *args, **keywords):
        raise TypeError("A device array was used on the host.")

    def __bool__(self):
        return bool(self.get())

    def __array_ufunc__(self, ufunc, method, *args, out=()):
        if ufunc.nout == 2:
            return tuple(
                self.xp.apply(ufunc.__name__, lambda *each, at=at: ufunc(*each)[at], *args)
                for at in range(2)
            )
        result = self.xp.apply(ufunc.__name__, getattr(ufunc, method), *args)
        for target in out:
            target[...] = result
        return out[0] if out else result

    def __array_function__(self, function, types, args, keywords):
        if function is np.ndim:
            return self.ndim
        return getattr(self.xp, function.__name__)(*args, **keywords)

    def __getattr__(self, name):
        if name in _ATTRIBUTES:
            return getattr(self.values, name)
        if name not in _METHODS:
            raise AttributeError(name)
        method = getattr(np.ndarray, name)
        return lambda *args, **keywords: self.xp.apply(name, method, self, *args, **keywords)

    def __dlpack_device__(self):
        return 2, self.xp.cuda.index

    def __len__(self):
        return len(self.values)

    def __getitem__(self, key):
        return self.xp.apply("__getitem__", np.ndarray.__getitem__, self, key)

    def __setitem__(self, key, value):
        if getattr(value, "dtype", self.dtype) != self.dtype:
            value = value.astype(self.dtype)
        self.xp.apply("__setitem__", np.ndarray.__setitem__, self, key, value)

    def get(self, stream=None, out=None, blocking=True):
        stream, values = stream or self.xp.cuda.get_current_stream(), self.values.copy()
        out = np.empty_like(values) if out is None else out
        out.reshape(-1).view(np.uint8).fill(255)
        self.xp.cuda.counts.downloaded_bytes += values.nbytes
        stream.enqueue(reads=[self.memory], on_end=lambda: np.copyto(out, values))
        if blocking:
            stream.synchronize()
        return out


class ArrayModule:
    ndarray = DeviceArray

    def __init__(self, index, capacity, is_dry=False):
        self.is_dry = is_dry
        self.cuda = Cuda(index, capacity)
        self.cuda.xp = self

    def __getattr__(self, name):
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        return lambda *args, **keywords: self.apply(name, getattr(np, name), *args, **keywords)

    def get_default_memory_pool(self):
        return SimpleNamespace(free_bytes=lambda: 0, get_limit=lambda: 0)

    def may_share_memory(self, a, b):
        return a.memory is b.memory and np.may_share_memory(a.values, b.values)

    def _new(self, values):
        assert self.cuda.local.is_selected
        assert values.dtype.isnative
        assert values.dtype.char in "?bBhHiIlLqQefdFD"
        strides = np.empty_like(values).strides
        array = DeviceArray(values.shape, values.dtype, self.cuda.alloc(values.nbytes), strides)
        array.values[...] = values
        return array

    def empty(self, shape, dtype):
        if self.is_dry:  # The memory holds zeros, and its pages are never touched.
            n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
            return DeviceArray(shape, dtype, self.cuda.alloc(n_bytes))
        # All bits set is NaN or -1, so a value that is never written does not pass for right.
        array = self._new(np.empty(shape, dtype))
        array.values.reshape(-1).view(np.uint8).fill(255)
        return array

    def array(self, host):
        array = self._new(host)
        self.cuda.counts.uploads += 1
        self.cuda.counts.uploaded_bytes += host.nbytes
        # Other memory is first copied to a pinned buffer.
        sent = host.tobytes() if is_pinned(host) else None

        def check():
            if sent is not None and host.tobytes() != sent:
                raise RaceError("Pinned memory was changed before it had been sent.")

        self.cuda.get_current_stream().enqueue(writes=[array.memory], on_end=check)
        return array

    def asarray(self, source):
        if isinstance(source, np.ndarray):
            return self.array(source)
        fields = source.__cuda_array_interface__
        address, own = fields["data"][0], memory_at(fields["data"][0])
        memory = self.cuda.UnownedMemory(own.ptr, own.size, source, self.cuda.index)
        pointer = self.cuda.MemoryPointer(memory, address - own.ptr)
        return DeviceArray(fields["shape"], fields["typestr"], pointer, fields["strides"])

    def apply(self, name, function, *args, **keywords):
        """Run one of NumPy's functions as CuPy would run its namesake."""
        arrays = _device_arrays([*args, *keywords.values()])
        convert = (lambda values: values) if name in _VIEWS | _COPIES else _flushed
        with np.errstate(all="ignore"):
            result = function(*_unwrap(args, convert), **keywords)
        if result is not None:
            result = np.asarray(convert(result))
            if name in _VIEWS | {"ascontiguousarray"} and (
                np.may_share_memory(result, arrays[0].values) or not result.size
            ):
                view = object.__new__(DeviceArray)
                view.memory, view.xp, view.values = arrays[0].memory, self, result
                return view
            result = self._new(result)
        assert self.cuda.local.is_selected
        self.cuda.counts.library_launches += 1
        written = arrays[0] if result is None else result
        self.cuda.get_current_stream().enqueue([each.memory for each in arrays], [written.memory])
        return result
