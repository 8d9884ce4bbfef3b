"""skdist beside its peers. Run ``python -m benchmarks --help`` from the root of the checkout."""

import os

from llvmlite.binding import get_host_cpu_features

# An old OpenBLAS in faiss's wheel takes newer CPUs for a Prescott, and is then far slower.
if get_host_cpu_features().get("avx512f"):
    os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")
