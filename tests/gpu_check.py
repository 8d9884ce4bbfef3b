"""Check the CUDA back end on a real GPU.

It runs the clone in place, and neither installs nor downloads anything. The interpreter needs the
library's dependencies, CuPy, a CUDA build of PyTorch, pytest, pytest-xdist and hypothesis, and the
PATH needs compute-sanitizer. Every chosen step runs, whatever became of the others. The exit status
is 0 only if all of them passed.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# These modules have no test for a real GPU, and import what the machine may lack.
IGNORED = [f"--ignore=tests/cuda/test_cuda_{name}.py" for name in ("compile", "devices")]
# With -v each failure is in the log at once, even if the run is cut short.
PYTEST = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "tests/cuda", *IGNORED]
PROBE = "import skdist; skdist.show_versions(); skdist.cdist([[0.0]], [[1.0]], device='cuda')"
_SANITIZER_REFUSAL = "Device not supported"
_SHOWN_LINES = 40
_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Step:
    """A command with a time limit. ``is_shown`` prints the end of its log even if it passes."""

    name: str
    seconds: float
    command: list[str]
    is_shown: bool = False


def _sanitized(tool):
    """Return the step for one sanitizer. test_cuda_every_kernel.py gives it every kernel."""
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    # Without its pool, CuPy gives each array an allocation whose bounds can be checked.
    return Step(tool, 180, [*sanitizer, *PYTEST, "-k", "tile_edges", "--no-gpu-pool"])


STEPS = [
    Step("probe", 180, [sys.executable, "-c", PROBE], is_shown=True),
    Step("digits", 180, [sys.executable, "tests/gpu_digits.py"], is_shown=True),
    Step("tests", 420, [*PYTEST, "-n", "auto", "--maxprocesses", "12"]),
    _sanitized("memcheck"),
    _sanitized("racecheck"),
    Step("speed", 300, [sys.executable, "-m", "benchmarks", "gpu", "--repeat", "3"], is_shown=True),
]


def _stop(process):
    """Interrupt the step, so that pytest reports its failures, and then kill what is left of it."""
    with contextlib.suppress(subprocess.TimeoutExpired, ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(_GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(step, log):
    """Run a step with its output going straight to the file ``log``, and return its verdict."""
    paths = [ROOT, ROOT / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=os.environ | settings,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        except OSError as error:
            print(f"{step.command[0]} cannot be started: {error}", file=output)
            return "NOT RUN"
    try:
        if process.wait(step.seconds) == 0:
            return "passed"
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    finally:
        _stop(process)
    return "NOT RUN" if _SANITIZER_REFUSAL in log.read_text(errors="replace") else "FAILED"


def main(arguments=None, steps=STEPS):
    by_name = {step.name: step for step in steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(by_name)}")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu-check", metavar="FOLDER")
    parser.add_argument("--seconds", type=float, help="one time limit for each step")
    options = parser.parse_args(arguments)
    for name in options.steps:
        if name not in by_name:
            parser.error(f"there is no step {name!r}; choose from {', '.join(by_name)}")
    options.logs.mkdir(parents=True, exist_ok=True)
    summary = []
    verdicts = set()
    for name in options.steps or by_name:
        step = by_name[name]
        log = options.logs / f"{name}.log"
        start = time.monotonic()
        verdict = run(replace(step, seconds=options.seconds or step.seconds), log)
        lines = log.read_text(errors="replace").strip().splitlines() or [""]
        if step.is_shown or verdict != "passed":
            print(f"--- {log}", *lines[-_SHOWN_LINES:], sep="\n", flush=True)
        summary.append(
            f"{name:<12}{verdict:<10}{time.monotonic() - start:4.0f} s  {lines[-1][:99]}"
        )
        # It is rewritten after each step, in case this process is itself cut short.
        (options.logs / "summary.txt").write_text("\n".join([*summary, ""]))
        verdicts.add(verdict)
    print("--- summary", *summary, sep="\n")
    return 0 if verdicts == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
