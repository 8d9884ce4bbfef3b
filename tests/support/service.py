"""Random sequences of appends, removals, pickling and queries, held to a plain model."""

import pickle

import numpy as np

import skdist
from helpers import assert_same_bits


class Service:
    """A ``NearestNeighbors``, beside the plain arrays that say what it must find.

    ``rows`` are added in their order, as ``contain`` wraps them.
    """

    def __init__(self, rng, rows, contain=np.asarray, metric="euclidean", params=None, **options):
        self.rng, self.rows, self.contain = rng, rows, contain
        self.keywords = {"metric": metric, **(params or {}), **options}
        self.model = skdist.NearestNeighbors(metric=metric, metric_params=params, **options)
        self.groups = rng.integers(rng.choice([1, 3, len(rows) // 4 + 1]), size=len(rows))
        self.is_live = np.zeros(0, bool)
        self.append(most=len(rows) // 2)

    def append(self, most=None):
        n = len(self.is_live)
        most = most or self.rng.choice([1, len(self.rows) // 8])
        added = slice(n, n + self.rng.integers(most // 2, most) + 1)
        if n < len(self.rows):
            self.model.partial_fit(self.contain(self.rows[added]), groups=self.groups[added])
            self.is_live = np.r_[self.is_live, np.ones(len(self.rows[added]), bool)]

    def remove(self):
        n = len(self.is_live)
        share = self.rng.choice([0, 0.02, 0.3, 1], p=[0.35, 0.35, 0.25, 0.05])
        # The rows are scattered, or fill one region. Some were removed before.
        order = (
            self.rng.permutation(n)
            if self.rng.random() < 0.5
            else self.rows[:n, 0].astype(float).argsort()
        )
        removed = order[: int(share * n) + 1]
        self.model.remove(removed)
        self.is_live[removed] = False

    def reload(self):
        self.model = pickle.loads(pickle.dumps(self.model))

    def _draw_search(self):
        """Return the queries, the keywords of a search, and its matrix with NaN where refused."""
        rng, n = self.rng, len(self.is_live)
        is_self = n < 3000 and rng.random() < 0.25
        chosen = np.arange(n) if is_self else rng.integers(len(self.rows), size=rng.choice([1, 40]))
        queries = self.contain(self.rows[chosen])
        is_findable = np.tile(self.is_live, (len(chosen), 1))
        keywords = {}
        if rng.random() < 0.4:
            keywords["mask"] = rng.random(n) < rng.choice([0.02, 0.7])
            is_findable &= keywords["mask"]
        if rng.random() < 0.5:
            keywords["among"] = str(rng.choice(["same", "other"]))
            is_same = self.groups[chosen, None] == self.groups[:n]
            is_findable &= is_same == (keywords["among"] == "same")
            if not is_self:
                keywords["query_groups"] = self.groups[chosen]
        if is_self:
            is_findable &= self.is_live[:, None] & ~np.eye(n, dtype=bool)
        references = self.contain(self.rows[:n])
        matrix = skdist.pairwise_distances(queries, references, method="direct", **self.keywords)
        return None if is_self else queries, keywords, np.where(is_findable, matrix, np.nan)

    def search(self):
        queries, keywords, matrix = self._draw_search()
        n = len(self.is_live)
        assert self.model.n_samples_fit_ == n
        k = int(self.rng.choice([1, 5, 140]))
        padded = np.pad(matrix, [(0, 0), (0, k)], constant_values=np.nan)
        order = np.argsort(padded, axis=1, kind="stable")
        ordered = np.take_along_axis(padded, order, axis=1)
        near = np.sort(np.nan_to_num(ordered[:, min(k, 4) - 1], nan=1))
        radius = np.float64(near[len(near) // 2])

        is_query = self.is_live if queries is None else slice(None)
        has_enough = not np.isnan(ordered[is_query, k - 1]).any()
        limit = [radius, None if has_enough else np.inf][self.rng.integers(2)]
        found = self.model.kneighbors(queries, k, max_distance=limit, **keywords)
        is_found = ordered[:, :k] <= np.float64(np.inf if limit is None else limit)
        distances = np.where(is_found, ordered[:, :k], np.inf).astype(matrix.dtype)
        assert_same_bits(found, [distances, np.where(is_found, order[:, :k], n)])

        graph = self.model.radius_neighbors_graph(queries, radius, "distance", True, **keywords)
        is_inside = ordered <= np.float64(radius)
        assert graph.shape == matrix.shape
        np.testing.assert_array_equal(np.diff(graph.indptr), is_inside.sum(axis=1))
        np.testing.assert_array_equal(graph.indices, order[is_inside])
        assert_same_bits(graph.data, ordered[is_inside])

    def run(self, n_steps):
        """Take random steps, and search after each."""
        for _ in range(n_steps):
            step = self.rng.choice([self.append, self.remove, self.reload], p=[0.45, 0.4, 0.15])
            step()
            self.search()
