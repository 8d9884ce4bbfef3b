"""The disk cache of compiled kernels.

Each kernel is one file, whose name holds all that shapes its code. So a stale file is never found.
A file starts with a checksum of the rest, since damaged machine code would crash the process.
Reading needs no write access, so a cache can be part of a read-only image.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import numba

import skdist_kernels
from skdist_kernels.cpu.llvm.numba_internals import MachineCode, user_cache_folder

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SEPARATOR = b"\0"


def _folders() -> list[Path]:
    """Return the folders that may hold kernels, in the order in which numba tries its own."""
    folders = [
        Path(skdist_kernels.__file__).parent / "__pycache__",
        user_cache_folder(),
    ]
    if numba.config.CACHE_DIR:
        folders.insert(0, Path(numba.config.CACHE_DIR))
    # A folder named as the package could hide that, if it lay beside a user's script.
    return [folder / "skdist-kernels" for folder in folders]


def _checksum(name: str, content: bytes) -> bytes:
    """The name counts too, so that a good file under a wrong name is not taken."""
    return hashlib.sha256(name.encode() + content).digest()


def _read_file(folder: Path, name: str) -> MachineCode | None:
    try:
        stored = (folder / name).read_bytes()
    except OSError:
        return None
    content = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(name, content):
        return None
    entry_symbol, environment_symbol, object_file = content.split(_SEPARATOR, 2)
    return MachineCode(entry_symbol.decode(), environment_symbol.decode(), object_file)


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def read_kernel(name: str) -> MachineCode | None:
    """Return a kernel from the first writable folder or a read-only one before it, if it is whole.

    Later folders are not read, so that an empty ``NUMBA_CACHE_DIR`` is an empty cache.
    """
    for folder in _folders():
        machine_code = _read_file(folder, name)
        if machine_code is not None or _is_writable(folder):
            return machine_code
    return None


def write_kernel(name: str, machine_code: MachineCode) -> None:
    """Keep a kernel in the first writable folder. With none, or a full disk, nothing is kept."""
    folder = next(filter(_is_writable, _folders()), None)
    if folder is None:
        return
    symbols = [machine_code.entry_symbol.encode(), machine_code.environment_symbol.encode()]
    content = _SEPARATOR.join([*symbols, machine_code.object_file])
    # Another process may read the file at any time, so it gets its name only once it is whole.
    unfinished = folder / f"{name}.{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        try:
            unfinished.write_bytes(_checksum(name, content) + content)
            unfinished.replace(folder / name)
        finally:
            unfinished.unlink(missing_ok=True)
