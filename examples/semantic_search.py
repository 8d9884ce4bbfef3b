"""Search texts by their meaning, and find those that nearly repeat each other.

Run ``python examples/semantic_search.py``. The texts are the docstrings of NumPy's and SciPy's
functions. Latent semantic analysis embeds them here; a neural model's embeddings work the same way.
"""

import inspect

import numpy as np
from scipy import linalg, signal, special, stats
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import skdist


def load_texts() -> dict[str, str]:
    return {
        f"{module.__name__}.{name}": " ".join(member.__doc__.split()[:60])
        for module in (np, linalg, signal, special, stats)
        for name, member in inspect.getmembers(module, callable)
        if member.__doc__ and not name.startswith("_")
    }


def main(question: str = "find eigenvalues and eigenvectors") -> tuple[list[str], set[tuple]]:
    """Return the answers from scipy.linalg, and the pairs of near-duplicates."""
    texts = load_texts()
    names = np.array(list(texts))
    embed = make_pipeline(TfidfVectorizer(stop_words="english"), TruncatedSVD(128, random_state=0))
    # float16 halves the memory, and the rows are searched as they are stored.
    rows = embed.fit_transform(texts.values()).astype(np.float16)
    model = skdist.NearestNeighbors(metric="cosine").fit(rows)

    is_linalg = np.char.startswith(names, "scipy.linalg")
    distances, indices = model.kneighbors(embed.transform([question]), 5, mask=is_linalg)
    for distance, name in zip(distances[0], names[indices[0]], strict=True):
        print(f"{distance:.3f} {name}")

    # nonzero() would drop the exact duplicates, whose distance is 0.
    edges = model.radius_neighbors_graph(radius=0.01, mode="distance").tocoo()
    pairs = {(names[i], names[j]) for i, j in zip(edges.row, edges.col, strict=True) if i < j}
    print(f"{len(pairs)} pairs of near-duplicates among {len(names)} texts")
    return names[indices[0]].tolist(), pairs


if __name__ == "__main__":
    main()
