"""Results as a table and as JSON."""

import json
import platform
import re
import sys
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import joblib
from threadpoolctl import threadpool_info

from benchmarks.row import Result
from skdist_kernels.cpu.llvm.target import current_target

PACKAGES = ["numpy", "numba", "scipy", "scikit-learn", "torch", "faiss-cpu", "numkong"]


class Table:
    """One group's rows, each printed as soon as it is measured."""

    def __init__(self, title: str, names: list[str]) -> None:
        self.title = title
        self.width = max(map(len, [title, *names]))

    def _print(self, name: str, *cells: str) -> None:
        layout = "{:>9}  {:<20}{:>9}{:>9}{:>8} {:<5}{:>8}{:>11}{:>10}"
        print(f"{name:<{self.width}} {layout.format(*cells)}".rstrip(), flush=True)

    def print_heading(self) -> None:
        print()
        figures = ["skdist", "against", "", "ratio", "target", ""]
        self._print(self.title, *figures, "error", "its error", "X @ Y.T")

    def print_row(self, name: str, result: Result) -> None:
        peer = result.best_peer
        self._print(
            name,
            format_figure(result.ours, result.unit),
            peer,
            format_figure(result.peers[peer], result.unit),
            f"{result.ratio:.2f}x",
            f"{result.target:.1f}x",
            "" if result.met else "SHORT",
            format_error(result.our_error),
            format_error(result.peer_errors.get(peer)),
            format_figure(result.yardstick, "s"),
        )


def format_figure(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "s" and value < 1:
        value, unit = (value * 1e3, "ms") if value >= 1e-3 else (value * 1e6, "us")
    return f"{value:.{2 if value < 10 else 1}f} {unit}"


def format_error(error: float | None) -> str:
    return "" if error is None else f"{error:.0e}" if error else "0"


def _describe_cpu() -> str:
    """Return the CPU's own name where Linux gives it. LLVM misnames the models that it lacks."""
    from llvmlite.binding import get_host_cpu_name

    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    names = re.findall(r"model name\s*: (.*)", text) or [get_host_cpu_name()]
    name = re.sub(r"\(R\)|\(TM\)| Processor", "", names[0])
    return f"{name} ({platform.machine()}, {current_target().name})"


def _describe_machine() -> dict[str, str]:
    installed = {package.name: package.version for package in metadata.distributions()}
    machine = {
        "cpu": _describe_cpu(),
        "cores": str(joblib.cpu_count()),
        "python": platform.python_version(),
        **{name: installed[name] for name in PACKAGES if name in installed},
    }
    if cupy := sys.modules.get("cupy"):  # Only the gpu group imports it.
        gpu = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        machine |= {"gpu": gpu, "cupy": cupy.__version__}
    return machine


def _describe_blas() -> str:
    """Each BLAS with its owner. A peer loads its own on import, so this comes after the rows."""
    kinds = [
        f"{Path(pool['filepath']).parent.name.removesuffix('.libs')}: {pool['internal_api']} "
        f"{pool['version']} {pool.get('architecture', '')}".strip()
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    # PyTorch links its BLAS statically, which hides it from threadpoolctl.
    if torch := sys.modules.get("torch"):
        found = re.findall(r"BLAS_INFO=(\w+)", torch.__config__.show())
        kinds += [f"torch: {name}" for name in found]
    return " + ".join(sorted(kinds))


def print_machine() -> None:
    print(", ".join(f"{name} {value}" for name, value in _describe_machine().items()))


def print_summary(results: list[Result], failures: int) -> None:
    met = sum(result.met for result in results)
    print(f"\n{met} on target, {len(results) - met} short, {failures} failed")
    print(f"BLAS of {_describe_blas()}")


def write_json(path: Path, results: dict[tuple[str, str], Result]) -> None:
    """Write every figure, with those of the peers that lost, which the table leaves out.

    The groups that the file has and this run lacks stay as they are, each with its own machine.
    """
    rows = [
        {"group": group, "name": name, "ratio": result.ratio, "best_peer": result.best_peer}
        | asdict(result)
        for (group, name), result in results.items()
    ]
    machine = _describe_machine() | {"blas": _describe_blas()}
    machines = {group: machine for group, _ in results}
    if path.exists():
        earlier = json.loads(path.read_text())
        rows += [row for row in earlier["rows"] if row["group"] not in machines]
        machines = earlier["machines"] | machines
        order = list(machines)
        rows.sort(key=lambda row: order.index(row["group"]))
    path.write_text(json.dumps({"machines": machines, "rows": rows}, indent=1) + "\n")
