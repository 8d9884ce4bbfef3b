"""The error of each library's euclidean distances as the data moves away from the origin.

Run ``python examples/error_by_offset.py [figure.png]``. PyTorch is included if it is installed.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import scipy.spatial.distance
import sklearn.metrics
from matplotlib.figure import Figure

import skdist

Function = Callable[[np.ndarray, np.ndarray], np.ndarray]
OFFSETS = {"float32": np.logspace(0, 6, 7), "float64": np.logspace(0, 12, 7)}
CHECKED_ROWS = 8


def torch_cdist(X: np.ndarray, Y: np.ndarray) -> np.ndarray:
    import torch

    return torch.cdist(torch.from_numpy(X), torch.from_numpy(Y)).numpy()


LIBRARIES: dict[str, Function] = {
    "skdist": skdist.cdist,
    "SciPy (always float64)": scipy.spatial.distance.cdist,
    "scikit-learn": sklearn.metrics.pairwise_distances,
    **({"PyTorch": torch_cdist} if find_spec("torch") else {}),
}


def largest_errors(dtype: str, offset: float) -> list[float]:
    """Each library's largest relative error, against longdouble on the same rounded input."""
    # Large enough for skdist to use a matrix product, as scikit-learn and PyTorch do.
    X, Y = np.random.default_rng(0).normal(offset, size=(2, 800, 64)).astype(dtype)
    exact = np.sqrt(np.square(X[:CHECKED_ROWS, None].astype(np.longdouble) - Y).sum(axis=-1))
    results = (function(X, Y)[:CHECKED_ROWS] for function in LIBRARIES.values())
    return [float(np.max(abs(result - exact) / exact)) for result in results]


def main(path: str = "error_by_offset.png") -> dict[str, float]:
    """Draw the errors, and return skdist's largest for each dtype."""
    figure, ours = Figure(figsize=(10, 4), layout="constrained"), {}
    for axes, (dtype, offsets) in zip(figure.subplots(1, 2, sharey=True), OFFSETS.items()):
        errors = np.transpose([largest_errors(dtype, offset) for offset in offsets])
        for name, row, marker in zip(LIBRARIES, errors, "o+s^"):
            axes.loglog(offsets, row, marker=marker, label=name)
            print(f"{dtype}  {name:<24}{row[0]:8.0e} near the origin{row[-1]:8.0e} far from it")
        axes.set(title=f"{dtype} input", xlabel="mean of the data, in standard deviations")
        ours[dtype] = errors[0].max()
    figure.axes[0].set(ylabel="largest relative error")
    figure.axes[1].legend()
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
    return ours


if __name__ == "__main__":
    main(*sys.argv[1:2])
