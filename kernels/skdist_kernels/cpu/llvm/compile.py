"""Compile generated kernels with numba, through a disk cache that checks itself."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

import skdist_kernels
from skdist_kernels.cpu.llvm.arguments import INTEGER, checked, received
from skdist_kernels.cpu.llvm.ir import Code, Value
from skdist_kernels.cpu.llvm.target import current_target, platform
from skdist_kernels.expression import digest_of
from skdist_kernels.lazy import bounded_cache

Kernel = Callable[..., int]
Body = Callable[..., Value | None]

_CHECKS_ARGUMENTS = os.environ.get("SKDIST_CHECK_KERNELS") == "1"

_bodies: dict[str, Body] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child that was forked in mid-compilation would wait for numba's own lock for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@intrinsic(prefer_literal=True)
def _emit(typing_context: Any, key: Any, arguments: Any) -> Any:
    """Emit the body that ``key`` names. An intrinsic for each body would never hit the cache."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code = Code(builder)
        # Inlined into numba's wrapper, a small kernel would be compiled twice.
        builder.function.attributes.add("noinline")
        given = zip(arguments, cgutils.unpack_tuple(builder, values[1]), strict=True)
        result = _bodies[key.literal_value](code, *(received(code, *each) for each in given))
        return (code.constant(0) if result is None else result).raw

    return INTEGER(key, arguments), generate


@cache
def _generator_digest() -> str:
    """numba notices edits to this file alone, but any file of the package may shape the code."""
    sources = sorted(Path(skdist_kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class _CacheEntry:
    """numba's files for one function, and a checksum: damaged machine code would crash."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = Path(folder), name
        self._seal = self._folder / f"{name}.sha256"

    def _files(self) -> list[Path]:
        names = sorted(name for name in os.listdir(self._folder) if self._name in name)
        return [self._folder / name for name in names if name.endswith((".nbi", ".nbc"))]

    def _checksum(self) -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in self._files())).digest()

    def discard_if_damaged(self) -> None:
        if not self._seal.exists() or self._seal.read_bytes() != self._checksum():
            for path in self._files():
                path.unlink(missing_ok=True)

    def seal(self) -> None:
        self._seal.write_bytes(self._checksum())


def _jit(function: Callable[..., Any], signature: Any, holds_gil: bool, *identity: object) -> Any:
    """Compile a numba function for one signature, and cache it if possible.

    ``identity`` must hold all that the function's closure adds to its source.
    """
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but skdist's kernels exist only as compiled code. Unset it."
        )
    # Functions with one name would share a cache slot, and a process could load the wrong one.
    name = digest_of(identity, str(signature), _generator_digest(), platform(), current_target())
    function.__qualname__ = f"{function.__name__}_{name}"
    options = {"nogil": not holds_gil, "error_model": "numpy", "no_cfunc_wrapper": True}
    with _lock:
        # There may be no writable folder, a full disk, or a half-written entry.
        with contextlib.suppress(Exception):
            cached = numba.njit(cache=True, **options)(function)
            entry = _CacheEntry(cached.stats.cache_path, name)
            entry.discard_if_damaged()
            cached.compile(signature)
            if cached.stats.cache_misses:
                entry.seal()
            cached.disable_compile()
            return cached
        return numba.njit(signature, **options)(function)


@bounded_cache
def _compiled(key: str, kinds: tuple[types.Type, ...], holds_gil: bool) -> Kernel:
    def kernel(arguments: Any) -> Any:
        return _emit(key, arguments)

    signature = (types.Tuple(kinds),)
    return _jit(kernel, signature, holds_gil, key).get_overload(signature)


def build_kernel(
    body: Body, arguments: Sequence[types.Type], *identity: object, holds_gil: bool = False
) -> Kernel:
    """Compile the code that ``body(code, *arguments)`` writes; ``identity`` tells bodies apart.

    The kernel takes its arguments as one tuple and returns an integer. For speed they are checked
    only if the environment has ``SKDIST_CHECK_KERNELS=1``, as it does in the tests. It runs
    without the GIL, unless it ``holds_gil`` and leaves that to ``Code.without_gil``.
    """
    key = digest_of(identity)
    # A cache lets several threads in at once, and each would compile the kernel.
    with _lock:
        _bodies[key] = body
        try:
            compiled = _compiled(key, tuple(arguments), holds_gil)
        finally:
            del _bodies[key]
    return checked(compiled, arguments) if _CHECKS_ARGUMENTS else compiled
