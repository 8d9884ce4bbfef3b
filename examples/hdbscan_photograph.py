"""HDBSCAN on 100,000 pixels of a photograph, whose matrix of distances would take 80 GB.

Run ``python examples/hdbscan_photograph.py [figure.png]``. The photograph is scikit-learn's sample
china.jpg, by danielbuechele (CC BY 2.0).
"""

import sys
import time

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.cluster import HDBSCAN
from sklearn.datasets import load_sample_image
from sklearn.pipeline import make_pipeline

import skdist

MIN_SAMPLES = 10


def load_photograph(height: int, width: int) -> np.ndarray:
    photograph = load_sample_image("china.jpg")
    rows, columns = (
        np.arange(count) * size // count for count, size in zip((height, width), photograph.shape)
    )
    return photograph[rows][:, columns]


def main(path: str = "hdbscan_photograph.png", height: int = 250, width: int = 400) -> np.ndarray:
    """Draw the clusters, and return each pixel's label."""
    photograph = load_photograph(height, width)
    # A row is a colour and a place. Crossing the picture counts as much as 200 levels of colour.
    places = np.indices((height, width)).reshape(2, -1).T * 200 / width
    X = np.hstack([photograph.reshape(-1, 3), places])

    # One value serves both steps: HDBSCAN cannot tell that a graph was built for another.
    model = make_pipeline(
        skdist.PairwiseDistanceTransformer(mode="connected", n_neighbors=MIN_SAMPLES),
        HDBSCAN(len(X) // 200, min_samples=MIN_SAMPLES, metric="precomputed", copy=False),
    )
    start = time.perf_counter()
    labels = model.fit_predict(X).reshape(height, width)
    summary = f"{labels.max() + 1} clusters among {len(X):,} pixels"
    print(f"{summary} in {time.perf_counter() - start:.1f} s; {(labels < 0).mean():.0%} are noise")

    figure = Figure(figsize=(10, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2, subplot_kw={"xticks": [], "yticks": []})
    left.imshow(photograph)
    left.set_title("The photograph")
    right.imshow(np.where(labels[..., None] < 0, 1.0, colormaps["tab10"](labels % 10)))
    right.set_title(f"{summary}, with noise in white")
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
    return labels


if __name__ == "__main__":
    main(*sys.argv[1:2])
