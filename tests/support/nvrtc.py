"""Compile a kernel as the library does, with no GPU and no driver."""

import re
import sys

import pytest

from skdist_kernels.cuda.compile import OPTIONS

if sys.platform == "darwin":
    pytest.skip("NVIDIA makes no NVRTC for macOS.", allow_module_level=True)

from cuda.bindings import nvrtc


def _checked(result):
    status, *values = result
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
    return values[0] if values else None


def compile_log(kernel, architecture, *more_options):
    """Build a cubin, and return what the compiler and the assembler said."""
    # CuPy adds the first two.
    options = [f"-arch={architecture}", "--device-as-default-execution-space", *OPTIONS]
    options = [option.encode() for option in (*options, *more_options, "--ptxas-options=-v")]
    program = _checked(nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        assert _checked(nvrtc.nvrtcGetCUBINSize(program)) > 0
        return log.decode()
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def spilled_bytes(log):
    counts = re.findall(r"(\d+) bytes spill", log)
    assert counts, log
    return sum(map(int, counts))
