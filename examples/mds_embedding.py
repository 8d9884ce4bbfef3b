"""Metric MDS of handwritten digits, by L-BFGS on the gradient from ``pdist_backward``.

Run ``python examples/mds_embedding.py [figure.png]``. The data ships with scikit-learn.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.manifold import smacof

import skdist


def stress_and_gradient(flat: np.ndarray, wanted: np.ndarray) -> tuple[float, np.ndarray]:
    """The sum of squared errors in the distances between points of the plane."""
    points = flat.reshape(-1, 2)
    distances = skdist.pdist(points)
    errors = distances - wanted
    gradient = skdist.pdist_backward(2 * errors, points, distances=distances)
    return np.square(errors).sum(), gradient.ravel()


def embed(X: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Move the points of ``start`` until their distances best match those of the rows of X."""
    fit = minimize(stress_and_gradient, start.ravel(), skdist.pdist(X), "L-BFGS-B", jac=True)
    return fit.x.reshape(-1, 2)


def embed_by_smacof(X: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The solver of scikit-learn's MDS, from the same start."""
    return smacof(skdist.pairwise_distances(X), init=start, n_init=1, eps=1e-6)[0]


SOLVERS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "L-BFGS with skdist": embed,
    "scikit-learn's MDS": embed_by_smacof,
}


def main(path: str = "mds_embedding.png", n_rows: int = 1000) -> dict[str, float]:
    """Draw both embeddings, and return the stress of each."""
    X, digits = (array[:n_rows] for array in load_digits(return_X_y=True))
    start, wanted = PCA(2).fit_transform(X), skdist.pdist(X)
    stress_and_gradient(start.ravel(), wanted)  # Compile before the clock starts.

    figure, stresses = Figure(figsize=(11, 5), layout="constrained"), {}
    for axes, (name, solve) in zip(figure.subplots(1, 2), SOLVERS.items()):
        began = time.perf_counter()
        points = solve(X, start)
        seconds = time.perf_counter() - began
        stresses[name] = stress_and_gradient(points.ravel(), wanted)[0]
        summary = f"{name}: stress {stresses[name]:.5g} in {seconds:.1f} s"
        print(summary)
        dots = axes.scatter(*points.T, c=digits, cmap="tab10", vmin=-0.5, vmax=9.5, s=10)
        axes.set(title=summary, aspect="equal", xticks=[], yticks=[])
    figure.colorbar(dots, ax=figure.axes, ticks=range(10), label="digit")
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
    return stresses


if __name__ == "__main__":
    main(*sys.argv[1:2])
