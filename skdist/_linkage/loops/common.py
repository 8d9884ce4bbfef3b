"""What the kernels of linkage share."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path

import numpy as np

from skdist_kernels.cpu.llvm.arguments import ArrayType

INTEGERS = ArrayType(np.int64, 1)
FLOATS = ArrayType(np.float64, 1)
PAIRS = ArrayType(np.int64, 2)


@cache
def source_digest() -> str:
    """Return a digest of this folder, for the cache keys of its kernels.

    The compile cache notices a change of ``skdist_kernels`` by itself, but not one of these files.
    """
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
