"""Check the CUDA back end on a real GPU, in under eight minutes: python tests/gpu_check.py

It runs the clone in place, and neither installs nor downloads anything. The interpreter needs the
library's dependencies, CuPy, a CUDA build of PyTorch, pytest, pytest-xdist and hypothesis, and the
PATH needs compute-sanitizer.
The exit status is 0 only if every step ran and passed.
"""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("", "_products", "_prefilter", "_gradients", "_equal")
TESTS = [f"tests/cuda/test_cuda{part}.py" for part in PARTS]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *TESTS]
PROBE = "import skdist; skdist.cdist([[0.0]], [[1.0]], device='cuda'); skdist.show_versions()"


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    command: list[str]
    is_shown: bool = False


def _sanitized(tool):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    # Without its pool, CuPy gives each array an allocation whose bounds can be checked.
    tests = [*PYTEST, "-k", "tile_edges", "--no-gpu-pool"]
    return Step(f"compute-sanitizer {tool}", 60, [*sanitizer, *tests])


STEPS = [
    Step("find the GPU", 30, [sys.executable, "-c", PROBE], is_shown=True),
    Step("gpu tests", 190, [*PYTEST, "-n", "auto", "--maxprocesses", "12"]),
    _sanitized("memcheck"),
    _sanitized("racecheck"),
    Step("speed", 130, [sys.executable, "-m", "benchmarks", "gpu", "--repeat", "3"], is_shown=True),
]


def run(step):
    """Return the step's verdict and its output."""
    paths = [ROOT, ROOT / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
    try:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        )
    except FileNotFoundError:
        return "NOT RUN", f"{step.command[0]} is not on the PATH."
    try:
        output = process.communicate(timeout=step.seconds)[0]
    except subprocess.TimeoutExpired:
        # The group holds the step's own children, which would keep the GPU busy.
        os.killpg(process.pid, signal.SIGKILL)
        return "TIMED OUT", process.communicate()[0]
    return "FAILED" if process.returncode else "passed", output


def main(steps=STEPS):
    """Run the steps, of which the first is a condition for the others."""
    lines, verdicts = [], []
    for step in steps:
        start = time.monotonic()
        verdict, output = run(step)
        if step.is_shown or verdict != "passed":
            print(output, flush=True)
        last_line = (output.strip().splitlines() or [""])[-1]
        lines.append(f"{step.name:<28}{verdict:<10}{time.monotonic() - start:4.0f} s  {last_line}")
        verdicts.append(verdict)
        if verdicts[0] != "passed":
            break
    print(*lines, sep="\n")
    return int(set(verdicts) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
