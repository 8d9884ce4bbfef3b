"""Cluster a made-up table of customers, with mixed columns and gaps, straight from pandas.

Usage: python examples/gower_clustering.py [figure.png]
"""

import sys

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.cluster import SpectralClustering
from sklearn.decomposition import KernelPCA
from sklearn.metrics import adjusted_rand_score

import skdist

# Mean age, mean monthly spend and mean years as a customer; usual plan, channel and autopay.
SEGMENTS = [
    (31, 35, 1.5, "basic", "app", False),
    (40, 55, 3.0, "family", "web", True),
    (47, 45, 4.0, "premium", "phone", True),
]


def customers(n_rows: int = 600) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table with some cells missing, and the segment of each row."""
    rng = np.random.default_rng(0)
    segment = rng.integers(len(SEGMENTS), size=n_rows)
    age, spend, years, plan, channel, autopay = (
        np.array(column)[segment] for column in zip(*SEGMENTS)
    )

    def mostly(usual: np.ndarray) -> np.ndarray:
        return np.where(rng.random(n_rows) < 0.92, usual, rng.permutation(usual))

    days = pd.to_timedelta(rng.gamma(4, 365 * years / 4).round(), "D")
    table = pd.DataFrame(
        {
            "age": rng.normal(age, 8).round(),
            "spend": rng.gamma(9, spend / 9),
            "joined": pd.Timestamp("2025-01-01") - days,
            "plan": pd.Categorical(mostly(plan)),
            "channel": mostly(channel),
            "autopay": pd.array(mostly(autopay), "boolean"),
        }
    )
    # Two rows with no column in common would have no distance, so one column is kept whole.
    gaps = (rng.random(table.shape) < 0.1) & (table.columns != "spend")
    return table.mask(gaps), segment


def main(path: str = "gower_clustering.png") -> dict[str, float]:
    """Draw both clusterings, and return how well each agrees with the segments."""
    table, segment = customers()
    numbers = table[["age", "spend"]]
    inputs = {
        "gower": (table, "all columns, as they are"),
        "euclidean": (((numbers - numbers.mean()) / numbers.std()).fillna(0), "age and spend"),
    }
    figure, scores = Figure(figsize=(11, 5), layout="constrained"), {}
    for axes, (metric, (X, columns)) in zip(figure.subplots(1, 2), inputs.items()):
        kernel = skdist.PairwiseDistanceTransformer(metric, mode="kernel").fit_transform(X)
        model = SpectralClustering(len(SEGMENTS), affinity="precomputed", random_state=0)
        found = model.fit_predict(kernel)
        scores[metric] = adjusted_rand_score(segment, found)
        summary = f"{metric} on {columns}: adjusted Rand index {scores[metric]:.2f}"
        print(summary)
        points = KernelPCA(2, kernel="precomputed", random_state=0).fit_transform(kernel)
        for index in range(len(SEGMENTS)):
            axes.scatter(*points[segment == index].T, s=12, label=f"true segment {index + 1}")
        axes.set(title=summary, xlabel="kernel PCA 1", ylabel="kernel PCA 2", xticks=[], yticks=[])
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
    return scores


if __name__ == "__main__":
    main(*sys.argv[1:2])
