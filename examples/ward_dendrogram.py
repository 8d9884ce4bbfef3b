"""Ward's dendrogram of 120,000 patches of a photograph, whose condensed matrix would take 58 GB.

Run ``python examples/ward_dendrogram.py [figure.png]``. The photograph is scikit-learn's sample
china.jpg, by danielbuechele (CC BY 2.0).
"""

import sys
import time

import numpy as np
from matplotlib.figure import Figure
from scipy.cluster import hierarchy
from sklearn.datasets import load_sample_image

import skdist

N_CLUSTERS = 24


def load_patches(height: int, width: int) -> np.ndarray:
    """Return a row with the colours of 2 × 2 pixels for each point of a grid on the photograph."""
    photograph = load_sample_image("china.jpg")
    windows = np.lib.stride_tricks.sliding_window_view(photograph, (2, 2), axis=(0, 1))
    rows = np.arange(height) * windows.shape[0] // height
    columns = np.arange(width) * windows.shape[1] // width
    return windows[rows][:, columns].reshape(height * width, -1)


def main(path: str = "ward_dendrogram.png", height: int = 300, width: int = 400) -> np.ndarray:
    """Draw the top of the tree and the clusters at its leaves, and return the linkage matrix."""
    X = load_patches(height, width)
    start = time.perf_counter()
    Z = skdist.linkage(X, "ward")
    print(f"Ward on {len(X):,} rows took {time.perf_counter() - start:.1f} s")
    print(f"SciPy's condensed matrix would take {len(X) * (len(X) - 1) / 2 * 8 / 1e9:.1f} GB")

    # Z is SciPy's linkage matrix, so all of scipy.cluster.hierarchy works on it.
    labels = hierarchy.fcluster(Z, N_CLUSTERS, "maxclust")
    nodes, node_labels = hierarchy.leaders(Z, labels)
    patches = X.reshape(len(X), 3, -1) / 255
    colours = np.zeros((N_CLUSTERS + 1, 3))
    for label in node_labels:
        colours[label] = patches[labels == label].mean(axis=(0, 2))

    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    drawn = hierarchy.dendrogram(
        Z, N_CLUSTERS, "lastp", ax=left, leaf_rotation=90, link_color_func=lambda node: "0.3"
    )
    label_of = dict(zip(nodes, node_labels))
    leaf_colours = colours[[label_of[node] for node in drawn["leaves"]]]
    left.scatter(left.get_xticks(), [0] * N_CLUSTERS, s=130, c=leaf_colours, marker="s", zorder=3)
    left.set_yscale("symlog", linthresh=Z[-N_CLUSTERS, 2])
    left.set_ylim(-0.1 * Z[-N_CLUSTERS, 2], 1.3 * Z[-1, 2])
    left.set(title="The last merges, with each cluster's colour and size", ylabel="Ward's distance")
    right.imshow(colours[labels].reshape(height, width, 3), aspect=427 / 640 * width / height)
    right.set(title=f"The patches in {N_CLUSTERS} clusters", xticks=[], yticks=[])
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
    return Z


if __name__ == "__main__":
    main(*sys.argv[1:2])
