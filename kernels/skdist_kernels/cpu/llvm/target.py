"""The CPU that kernels are compiled for, and the shape of its vector unit.

A CPU has over a hundred features, and most of them mean nothing to a kernel. Kernels are compiled
for the architecture's baseline plus the few features that shape their code. So a cache of kernels
serves every CPU that agrees in those few.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numba
from llvmlite import binding

from skdist_kernels.cpu.llvm.numba_internals import Machine

_X86_64_V2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_X86_64_V3 = _X86_64_V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_X86_64_V4 = _X86_64_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_LEVELS = {
    "x86-64": frozenset[str](),
    "x86-64-v2": _X86_64_V2,
    "x86-64-v3": _X86_64_V3,
    "x86-64-v4": _X86_64_V4,
}
"""The features of each named level of x86-64, as far as a kernel can use them."""

_BYTE_AND_BIT_FEATURES = {"avxvnni", "avx512vnni", "avx512vpopcntdq", "avx512bitalg", "avx512vbmi"}
_SHAPING_FEATURES = {
    "x86_64": _X86_64_V4 | _BYTE_AND_BIT_FEATURES,
    "aarch64": frozenset({"dotprod"}),
}
_BASELINE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}


@dataclass(frozen=True)
class Cpu:
    """The instructions that a kernel may use.

    Attributes
    ----------
    architecture : str
        "x86_64", "aarch64", or LLVM's name of another.
    features : tuple of str
        The features beyond the architecture's baseline, sorted.
    """

    architecture: str
    features: tuple[str, ...]

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def machine(self) -> Machine:
        """The same CPU as LLVM names it. An empty name stands for the architecture's default."""
        features = ",".join(f"+{feature}" for feature in self.features)
        return Machine(_BASELINE_CPUS.get(self.architecture, ""), features)


def describe_cpu(triple: str, host_features: set[str], name: str | None, flags: str | None) -> Cpu:
    """Return the CPU to compile for, from the host's features and numba's two settings.

    ``name`` is ``NUMBA_CPU_NAME`` and ``flags`` is ``NUMBA_CPU_FEATURES``, or None if not set.
    """
    architecture = triple.partition("-")[0].replace("arm64", "aarch64")
    if name in _LEVELS:
        features = set(_LEVELS[name])
        _check_level(name, architecture, features - host_features)
    elif flags is None:
        features = set(host_features)
    else:
        features = set()
    for flag in (flags or "").split(","):
        if flag.startswith("+"):
            features.add(flag[1:])
        else:
            features.discard(flag[1:])
    if architecture in _SHAPING_FEATURES:
        features &= _SHAPING_FEATURES[architecture]
    return Cpu(architecture, tuple(sorted(features)))


def _check_level(level: str, architecture: str, missing: set[str]) -> None:
    """Raise if the host is below a named level, whose instructions would crash the process."""
    if architecture != "x86_64":
        reason = f"is {architecture}"
    elif missing:
        reason = f"lacks {', '.join(sorted(missing))}"
    else:
        return
    raise RuntimeError(
        f"NUMBA_CPU_NAME is {level}, but this CPU {reason}. Name a level that it has, or unset it."
    )


def _host_features() -> set[str]:
    try:
        features = {name for name, is_set in binding.get_host_cpu_features().items() if is_set}
    except RuntimeError:  # LLVM cannot read the features on every platform.
        return set()
    if numba.config.ENABLE_AVX:
        return features
    # LLVM would turn AVX back on for the two features that imply it.
    return {name for name in features if not name.startswith(("avx", "fma", "f16c"))}


@cache
def current_cpu() -> Cpu:
    """Return the host's CPU, unless ``NUMBA_CPU_NAME`` or ``NUMBA_CPU_FEATURES`` names another."""
    triple = binding.get_process_triple()
    return describe_cpu(triple, _host_features(), numba.config.CPU_NAME, numba.config.CPU_FEATURES)


@cache
def tuned_cpu_name() -> str:
    """Return the CPU for which instructions are ordered. It changes no result, so no key has it."""
    return numba.config.CPU_NAME or binding.get_host_cpu_name()


@dataclass(frozen=True)
class Target:
    """A CPU's vector unit, which sets the shape of a kernel's tiles.

    Attributes
    ----------
    name : str
        The name of the vector instructions.
    vector_bytes, registers : int
        The size of a vector register, and their number.
    counts_words : bool
        Whether one instruction counts the bits of each 32-bit lane.
    reads_memory : bool
        Whether arithmetic can take an operand from memory, and so needs no register for it.
    """

    name: str
    vector_bytes: int
    registers: int
    counts_words: bool = False
    reads_memory: bool = True


def vector_unit_of(cpu: Cpu) -> Target:
    if not cpu.is_x86:
        return Target("128-bit", vector_bytes=16, registers=32, reads_memory=False)
    if "avx512f" in cpu.features:
        counts_words = "avx512vpopcntdq" in cpu.features
        return Target("AVX-512", vector_bytes=64, registers=32, counts_words=counts_words)
    if "avx2" in cpu.features:
        return Target("AVX2", vector_bytes=32, registers=16)
    if "avx" in cpu.features:
        return Target("AVX", vector_bytes=32, registers=16)
    return Target("SSE2", vector_bytes=16, registers=16)


@cache
def current_target() -> Target:
    return vector_unit_of(current_cpu())
