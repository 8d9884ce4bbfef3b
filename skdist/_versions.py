"""The version of skdist, and a report of what is installed, for bug reports."""

import platform
from importlib import metadata

from skdist._inputs.devices import describe_gpu
from skdist._utils.threads import count_threads
from skdist_kernels.cpu.llvm.target import current_target

__version__ = "0.1.0"

_PACKAGES = (
    "numpy",
    "scipy",
    "scikit-learn",
    "numba",
    "llvmlite",
    "joblib",
    "narwhals",
    "torch",
    "dask",
)


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def show_versions() -> None:
    """Print the versions in use, the CPU target, the number of threads and the state of the GPU.

    Examples
    --------
    >>> import skdist
    >>> skdist.show_versions()
    skdist: ...
    """
    facts = {
        "skdist": __version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{package: _version_of(package) for package in _PACKAGES},
        "CPU target": current_target().name,
        "threads": count_threads(None),
        "GPU": describe_gpu(),
    }
    for name, fact in facts.items():
        print(f"{name}: {fact}")
