"""Turn the code that writes a kernel into a compiled numba function, through the disk cache."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import llvmlite
import numba
from llvmlite import binding, ir

import skdist_kernels
from skdist_kernels.cpu.llvm.arguments import ArgumentTuple, ArgumentType, checked, received
from skdist_kernels.cpu.llvm.disk_cache import read_kernel, write_kernel
from skdist_kernels.cpu.llvm.ir import Code, Value
from skdist_kernels.cpu.llvm.numba_internals import MachineCode, compile_function, load_function
from skdist_kernels.cpu.llvm.target import current_cpu, current_target
from skdist_kernels.expression import digest_of
from skdist_kernels.lazy import bounded_cache

Kernel = Callable[..., int]
"""A compiled kernel. It takes its arguments as one tuple, and returns an integer."""
Body = Callable[..., Value | None]
"""Writes a kernel, given a ``Code`` and the kernel's arguments, and gives its result or None."""

_CHECKS_ARGUMENTS = os.environ.get("SKDIST_CHECK_KERNELS") == "1"

_bodies: dict[str, Body] = {}
"""The body of each kernel that is being built, by its name."""
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child that was forked in mid-compilation would wait for numba's own lock for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _compile(name: str, kinds: Sequence[ArgumentType], holds_gil: bool) -> MachineCode:
    """Compile a numba function that consists of the body with this name."""

    def write(builder: ir.IRBuilder, slots: ir.Value) -> ir.Value:
        code = Code(builder)
        # Inlined into numba's wrapper, a small kernel would be compiled twice.
        builder.function.attributes.add("noinline")
        result = _bodies[name](code, *received(code, kinds, slots))
        if result is None:
            result = code.constant(0)
        return result.raw

    # numba's symbols hold the name of the argument's type, so those of two kernels differ.
    argument_tuple = ArgumentTuple(name, kinds)
    return compile_function(write, argument_tuple, current_cpu().machine, holds_gil)


@cache
def _toolchain_digest() -> str:
    """Return a digest of all that shapes a kernel, apart from the kernel's own name and the CPU."""
    package = Path(skdist_kernels.__file__).parent
    sources = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        sources.update(path.read_bytes())
    python = sys.implementation.cache_tag, getattr(sys, "abiflags", "")
    versions = python, numba.__version__, llvmlite.__version__
    return digest_of(sources.hexdigest(), versions, binding.get_process_triple())


@bounded_cache
def _loaded(name: str, kinds: tuple[ArgumentType, ...], holds_gil: bool) -> Kernel:
    """Load a kernel from the disk cache, and compile it first if it is not there."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but skdist's kernels exist only as compiled code. Unset it."
        )
    file_name = f"{_toolchain_digest()}-{name}.kernel"
    machine_code = read_kernel(file_name)
    if machine_code is None:
        machine_code = _compile(name, kinds, holds_gil)
        write_kernel(file_name, machine_code)
    return load_function(machine_code, current_cpu().machine)


def build_kernel(
    body: Body, arguments: Sequence[ArgumentType], *identity: object, holds_gil: bool = False
) -> Kernel:
    """Compile the code that ``body(code, *arguments)`` writes.

    Parameters
    ----------
    body : callable
        The function that writes the kernel. It is called only if the kernel is in no cache.
    arguments : sequence of ArrayType or INTEGER
        The types of the kernel's arguments. For speed, a call is checked against them only if the
        environment has ``SKDIST_CHECK_KERNELS=1``, as it does in the tests.
    *identity
        Values that tell this body from all others, and have the same ``repr`` in every process.
    holds_gil : bool, default=False
        Whether the kernel starts with the GIL, and leaves releasing it to ``Code.without_gil``.
    """
    kinds = tuple(arguments)
    name = digest_of(identity, kinds, holds_gil, current_cpu(), current_target())
    # A cache lets several threads in at once, and each would compile the kernel.
    with _lock:
        _bodies[name] = body
        try:
            kernel = _loaded(name, kinds, holds_gil)
        finally:
            del _bodies[name]
    if _CHECKS_ARGUMENTS:
        return checked(kernel, kinds)
    return kernel
