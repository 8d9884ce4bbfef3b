"""DBSCAN on places around the globe, through a radius graph whose dense form would take 80 GB.

Run ``python examples/dbscan_radius_graph.py [figure.png]``. The places are synthetic.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.cluster import DBSCAN

import skdist

EARTH_RADIUS_KM = 6371
# Latitude and longitude. One region lies across the date line, and one around the pole.
REGIONS = np.array([[50, 10], [35, -100], [-15, -55], [20, 90], [-20, 180], [90, 0]])


def make_places(n_rows: int) -> np.ndarray:
    """Points in space on the Earth's surface, in km: half in the regions, and half anywhere."""
    rng = np.random.default_rng(0)
    latitude, longitude = np.radians(REGIONS[rng.integers(len(REGIONS), size=n_rows // 2)]).T
    centres = np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude)
    crowded = rng.normal([*centres, np.sin(latitude)], 0.08)
    directions = np.hstack([crowded, rng.normal(size=crowded.shape)])
    return EARTH_RADIUS_KM * (directions / np.linalg.norm(directions, axis=0)).T


def main(path: str = "dbscan_radius_graph.png", n_rows: int = 100_000, km: float = 115) -> int:
    """Draw the clusters, and return how many there are."""
    places = make_places(n_rows)

    # One value serves both steps: DBSCAN cannot tell that a smaller radius left pairs out.
    transformer = skdist.PairwiseDistanceTransformer(mode="radius", radius=km)
    graph = transformer.fit_transform(places)
    labels = DBSCAN(eps=km, min_samples=30, metric="precomputed").fit_predict(graph)

    n_clusters = int(labels.max()) + 1
    stored, dense = graph.data.nbytes + graph.indices.nbytes, n_rows**2 * graph.dtype.itemsize
    summary = f"{n_clusters} clusters from a graph of {stored / 1e6:.0f} MB"
    print(f"{summary}, in place of a matrix of {dense / 1e9:.0f} GB")

    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes = figure.add_subplot(projection="mollweide")
    axes.set(title=summary, xticks=[], yticks=[])
    (x, y, z), noise = places.T, labels < 0
    angles = np.array([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])
    axes.scatter(*angles[:, noise], color="lightgrey", s=1, linewidths=0)
    axes.scatter(*angles[:, ~noise], c=labels[~noise], cmap="tab10", vmax=9, s=2, linewidths=0)
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
    return n_clusters


if __name__ == "__main__":
    main(*sys.argv[1:2])
