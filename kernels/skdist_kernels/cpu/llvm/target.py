"""The vector unit that numba compiles for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from numba.core.registry import cpu_target


@dataclass(frozen=True)
class Target:
    """A CPU, as far as the shape of a kernel depends on it."""

    name: str
    vector_bytes: int
    registers: int
    counts_words: bool = False
    """Whether one instruction counts the bits of each 32-bit lane."""
    reads_memory: bool = True
    """Whether arithmetic can take an operand from memory, and so needs no register for it."""


def describe(triple: str, cpu: str, features: str) -> Target:
    """The target for LLVM's names of a platform, a CPU and its features."""
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if not triple.startswith(("x86", "i686")):
        return Target(f"{cpu} (128-bit)", 16, 32, reads_memory=False)
    if "avx512f" in enabled:
        return Target(f"{cpu} (AVX-512)", 64, 32, "avx512vpopcntdq" in enabled)
    if "avx" in enabled:
        return Target(f"{cpu} ({'AVX2' if 'avx2' in enabled else 'AVX'})", 32, 16)
    return Target(f"{cpu} (SSE2)", 16, 16)


@cache
def platform() -> tuple[str, str, str]:
    """The triple, CPU and features in force, which ``NUMBA_CPU_NAME`` can change."""
    return cpu_target.target_context.codegen().magic_tuple()


@cache
def current_target() -> Target:
    return describe(*platform())
