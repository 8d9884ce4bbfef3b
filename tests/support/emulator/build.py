"""Build kernels with the host's C++ compiler, once for each text."""

import hashlib
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
_FOLDER = HERE / "__pycache__"
_FLAGS = [
    "-std=c++17",
    "-ffp-contract=off",
    "-fsanitize=address,bounds,alignment",
    "-fno-sanitize-recover=all",
    "-pipe",
]


def _build(source, *flags):
    flags = [*_FLAGS, *flags]
    path = _FOLDER / f"{hashlib.sha256(repr([source, flags]).encode()).hexdigest()[:24]}.bin"
    if not path.exists():
        _FOLDER.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "g++"), "-x", "c++", "-", *flags, "-o", draft]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        draft.replace(path)
    return path


def worker():
    source = "\n".join((HERE / name).read_text() for name in ("worker.cpp", "tensor_core.cpp"))
    return _build(source, "-O2", "-rdynamic", "-ldl", "-Wl,--no-as-needed", "-lm")


def library(kernel):
    entry = f'extern "C" void entry(void** arguments) {{ call({kernel.name}, arguments); }}'
    source = "\n".join([(HERE / "cuda.h").read_text(), kernel.source, entry])
    # Unoptimised code keeps every access, and compiles fastest. The worker has the libraries.
    flags = ["-O0", "--param=asan-instrumentation-with-call-threshold=0", "-fno-exceptions"]
    return _build(source, *flags, "-shared", "-fPIC", "-fno-gnu-unique", "-nostdlib")
