"""The compiler's options, and a disk cache of its output that checks itself."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from skdist_kernels.expression import digest_of

OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false")
"""Subnormal numbers must survive: a distance of normal size can be made of them."""

_SEAL_BYTES = hashlib.sha256().digest_size


def _folder() -> Path:
    root = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    return Path(root) / "skdist"


def cached_binary(source: str, target: object, build: Callable[[str], bytes]) -> bytes:
    """``build(source)``, from the disk if possible. ``target`` names the compiler and the GPU."""
    path = _folder() / f"{digest_of(source, OPTIONS, target)}.cubin"
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        seal, binary = content[:_SEAL_BYTES], content[_SEAL_BYTES:]
        if seal == hashlib.sha256(binary).digest():
            return binary
    binary = build(source)
    # There may be no writable folder, and another process may be reading this entry.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(hashlib.sha256(binary).digest() + binary)
        os.replace(draft.name, path)
    return binary
