"""Define a metric that shrugs off wild values, and fit cluster centres by its gradient.

Run ``python examples/own_metric.py [figure.png]``. The points are synthetic.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize

import skdist

# Like a square for a small difference, and only logarithmic for a large one.
CAUCHY = skdist.Metric(lambda x, y: np.log1p((x - y) ** 2), name="cauchy")
TRUE_CENTRES = np.array([[0.0, 0.0], [6.0, 1.0], [2.0, 6.0]])


def make_points() -> np.ndarray:
    """Three clusters, seen by a sensor that now and then reads far too high."""
    rng = np.random.default_rng(0)
    points = rng.normal(TRUE_CENTRES.repeat(200, axis=0), 0.6)
    return points + (rng.random(points.shape) < 0.1) * rng.uniform(0, 12, points.shape)


def fit_centres(points: np.ndarray, start: np.ndarray, metric: str | skdist.Metric) -> np.ndarray:
    """Minimise the sum of the distances from each point to its nearest centre."""

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        centres = flat.reshape(start.shape)
        distances = skdist.cdist(points, centres, metric)
        nearest = np.eye(len(centres))[distances.argmin(axis=1)]
        _, gradient = skdist.cdist_backward(nearest, points, centres, metric, distances=distances)
        return (nearest * distances).sum(), gradient.ravel()

    return minimize(loss_and_gradient, start.ravel(), jac=True).x.reshape(start.shape)


def main(path: str = "own_metric.png") -> dict[str, float]:
    """Draw the centres that each metric finds, and return the largest miss of each."""
    points, misses = make_points(), {}
    figure = Figure(figsize=(6.5, 6), layout="constrained")
    axes = figure.subplots()
    axes.scatter(*points.T, color="silver", s=8)
    for name, metric, marker in [("sqeuclidean", "sqeuclidean", "s"), ("cauchy", CAUCHY, "X")]:
        centres = fit_centres(points, TRUE_CENTRES + 1, metric)
        misses[name] = skdist.paired_distances(centres, TRUE_CENTRES).max()
        label = f"{name}: centres off by up to {misses[name]:.2f}"
        print(label)
        axes.scatter(*centres.T, marker=marker, s=90, edgecolors="white", label=label)
    axes.set(aspect="equal")
    axes.legend()
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
    return misses


if __name__ == "__main__":
    main(*sys.argv[1:2])
