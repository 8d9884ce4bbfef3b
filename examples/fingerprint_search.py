"""Find the most similar fingerprints by Tanimoto similarity, without unpacking their bits.

Run ``python examples/fingerprint_search.py``. The fingerprints are synthetic.
"""

import numpy as np

import skdist

N_BITS = 2048


def random_bits(rng: np.random.Generator, n_rows: int, halvings: int) -> np.ndarray:
    """Rows as ``np.packbits`` gives them, with one bit in ``2**halvings`` set."""
    draws = rng.integers(256, size=(halvings, n_rows, N_BITS // 8), dtype=np.uint8)
    return np.bitwise_and.reduce(draws)


def main(n_rows: int = 100_000, n_queries: int = 500) -> float:
    """Search for altered copies of some rows, and return the share whose source comes first."""
    rng = np.random.default_rng(0)
    library = random_bits(rng, n_rows, halvings=4)
    sources = rng.choice(n_rows, n_queries, replace=False)
    queries = library[sources] ^ random_bits(rng, n_queries, halvings=5)

    # Tanimoto similarity is 1 minus the Jaccard distance. n_bits says that the rows are packed.
    distances, indices = skdist.kneighbors(queries, library, 3, metric="jaccard", n_bits=N_BITS)
    similar = skdist.radius_neighbors(queries, library, 0.4, metric="jaccard", n_bits=N_BITS)

    print(f"{n_rows:,} fingerprints of {N_BITS} bits take {library.nbytes / 1e6:.0f} MB")
    for source, rows, similarities in zip(sources[:3], indices, 1 - distances):
        hits = ", ".join(f"{row} ({value:.2f})" for row, value in zip(rows, similarities))
        print(f"  nearest to a variant of {source}: {hits}")
    found = float(np.mean(indices[:, 0] == sources))
    print(f"The source comes first for {found:.0%} of {n_queries} queries")
    print(f"{similar.nnz} pairs have a similarity of at least 0.6")
    return found


if __name__ == "__main__":
    main()
