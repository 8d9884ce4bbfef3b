"""The compiler's options, and a disk cache of its output that detects damaged entries."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from skdist_kernels.expression import digest_of

OPTIONS = (
    "--std=c++17",
    # The only fused multiply-adds are those in the source, so every kernel gives the same bits.
    "--fmad=false",
    # Subnormal numbers must survive, because a distance of normal size can be made of them.
    "--ftz=false",
)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached_binary(source: str, target: object, build: Callable[[str], bytes]) -> bytes:
    """Return ``build(source)``, from the disk if possible.

    ``target`` names the compiler and the GPU, and is part of the key.
    """
    path = _cache_folder() / f"{digest_of(source, OPTIONS, target)}.cubin"
    binary = _read_entry(path)
    if binary is None:
        binary = build(source)
        _write_entry(path, binary)
    return binary


def _cache_folder() -> Path:
    cupy_folder = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    return Path(cupy_folder) / "skdist"


def _read_entry(path: Path) -> bytes | None:
    """Return the binary in a file, or None if the file is missing or fails its checksum."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum = content[:_CHECKSUM_BYTES]
    binary = content[_CHECKSUM_BYTES:]
    return binary if checksum == hashlib.sha256(binary).digest() else None


def _write_entry(path: Path, binary: bytes) -> None:
    """Store a checksum and then the binary, if the folder can be written."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another process may be reading this entry, so it is replaced in one step.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(hashlib.sha256(binary).digest() + binary)
        os.replace(draft.name, path)
