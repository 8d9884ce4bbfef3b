"""The 10 nearest among fitted references, on real data. Each peer's index is built beforehand."""

import tracemalloc
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

import skdist
from benchmarks import real
from benchmarks.comparison import Comparison, compared
from benchmarks.row import Result, Row
from benchmarks.timing import Effort

K = 10
Search = Callable[[np.ndarray], Any]
Source = Callable[[], tuple[np.ndarray, np.ndarray]]


def _filled(index: Any, Y: np.ndarray, **given: Any) -> Search:
    index.train(Y[:20_000])
    index.add(Y)
    return lambda X: index.search(X, K, **given)


def _panorama(Y: np.ndarray) -> Search:
    import faiss

    d = Y.shape[1]
    levels = faiss.IndexFlatL2Panorama(d, 8)
    return _filled(faiss.IndexPreTransform(faiss.PCAMatrix(d, d), levels), Y)


def dense_peers(Y: np.ndarray, n_queries: int) -> dict[str, Search]:
    import faiss
    from sklearnex.neighbors import NearestNeighbors

    peers = {"faiss": _filled(faiss.IndexFlatL2(Y.shape[1]), Y), "Panorama": _panorama(Y)}
    if n_queries > 1:
        peers["intelex"] = NearestNeighbors(n_neighbors=K, algorithm="brute").fit(Y).kneighbors
    return peers


def _race(X: np.ndarray, n_queries: int, ours: Search, peers: dict[str, Search]) -> Comparison:
    """Each call takes other queries, so that no cache or branch predictor has seen them."""

    def asking(search: Search) -> Callable[[], Any]:
        queries = cycle(np.split(X, len(X) // n_queries))
        # Queries differ in their cost, so a run of lone ones takes many.
        return lambda: [search(next(queries)) for _ in range(50 if n_queries == 1 else 1)]

    return Comparison(asking(ours), {name: asking(search) for name, search in peers.items()})


def _fitted(Y: np.ndarray, **settings: Any) -> Any:
    return skdist.NearestNeighbors(n_neighbors=K, **settings).fit(Y)


def _name(source: Source, n_queries: int, note: str = "") -> str:
    return f"{source.__name__}{note}, {'50 lone' if n_queries == 1 else n_queries} queries"


def dense(source: Source, n_queries: int, target: float) -> Row:
    def build() -> Comparison:
        X, Y = source()
        return _race(X, n_queries, _fitted(Y).kneighbors, dense_peers(Y, n_queries))

    return compared(_name(source, n_queries), target, build)


def narrow(dtype: str) -> Row:
    def build() -> Comparison:
        import faiss

        X, Y = real.sentences()
        kinds = faiss.ScalarQuantizer
        kind, scale = (kinds.QT_fp16, 1) if dtype == "float16" else (kinds.QT_8bit, 127 / Y.max())
        index = faiss.IndexScalarQuantizer(Y.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
        model = _fitted((Y * scale).clip(-127).astype(dtype), metric="cosine", dtype=np.float32)
        return _race(X, 1, model.kneighbors, {"faiss": _filled(index, Y)})

    return compared(_name(real.sentences, 1, f" as {dtype}, cosine"), 2, build)


def fingerprints() -> Comparison:
    import faiss

    X, Y = np.split(np.random.default_rng(0).integers(256, size=(201_000, 128), dtype="u1"), [1000])
    model = _fitted(Y, metric="hamming", metric_params={"n_bits": 1024})
    return _race(X, 1, model.kneighbors, {"faiss": _filled(faiss.IndexBinaryFlat(1024), Y)})


def masked() -> Comparison:
    import faiss

    X, Y = real.sift()
    model, mask = _fitted(Y), np.random.default_rng(0).random(len(Y)) < 0.5
    selector = faiss.IDSelectorBitmap(np.packbits(mask, bitorder="little"))
    peer = _filled(faiss.IndexFlatL2(128), Y, params=faiss.SearchParameters(sel=selector))
    return _race(X, 1, lambda X: model.kneighbors(X, mask=mask), {"faiss": peer})


def places(metric: str, n_queries: int, target: float) -> Row:
    def build() -> Comparison:
        from scipy.spatial import KDTree
        from sklearn.neighbors import BallTree, NearestNeighbors

        X, Y = real.places()
        if metric == "haversine":
            ball = BallTree(Y, metric=metric)
            peers = {"BallTree": lambda X: ball.query(X, K)}
            if n_queries > 1:
                threaded = NearestNeighbors(n_neighbors=K, metric=metric, n_jobs=-1).fit(Y)
                peers["BallTree n_jobs"] = threaded.kneighbors
        else:
            tree = KDTree(Y)
            peers = {f"KDTree {n}": lambda X, n=n: tree.query(X, K, workers=n) for n in (1, -1)}
        return _race(X, n_queries, _fitted(Y, metric=metric).kneighbors, peers)

    return compared(_name(real.places, n_queries, f", {metric}"), target, build)


def fit_time(source: Source) -> Row:
    """It faces the index that answers lone queries fastest, and has no target."""

    def build() -> Comparison:
        from scipy.spatial import KDTree

        Y = source()[1]
        name, peer = ("KDTree", KDTree) if source is real.places else ("Panorama", _panorama)
        return Comparison(partial(_fitted, Y), {name: partial(peer, Y)})

    return compared(f"{source.__name__}, fit", 0, build)


def fit_memory(source: Source) -> Row:
    """What a model keeps beside its copy of the rows."""

    def measure(_: Effort) -> Result:
        Y = source()[1]
        _fitted(Y)  # The compiler's memory is not the model's.
        tracemalloc.start()
        try:
            model = _fitted(Y)
            kept = tracemalloc.get_traced_memory()[0] - Y.nbytes
        finally:
            tracemalloc.stop()
        # A tree may hold one more copy and three numbers a row, and codes half the float32 size.
        bound = Y.nbytes + 24 * len(Y) if model.n_features_in_ <= 16 else 2 * Y.size
        return Result(kept / 2**20, {"the bound": bound / 2**20}, unit="MiB")

    return Row(f"{source.__name__}, fit's memory", measure)


def used_once() -> Comparison:
    X, Y = real.sift()
    model = skdist.PairwiseDistanceTransformer(mode="knn", n_neighbors=K - 1)
    plain = {"skdist.kneighbors": lambda: skdist.kneighbors(X, Y, K)}
    return Comparison(lambda: model.fit(Y).transform(X), plain)


def periodic() -> Comparison:
    from scipy.spatial import KDTree

    X = np.random.default_rng(0).uniform(0, 100, (100_000, 3))

    def peer() -> Any:
        tree = KDTree(X, boxsize=100)
        return tree.sparse_distance_matrix(tree, 3.5, output_type="ndarray")

    return Comparison(lambda: skdist.radius_neighbors(X, None, 3.5, boxsize=100), {"KDTree": peer})


ROWS = [
    *(dense(source, 1, 3) for source in (real.patches, real.sift, real.sentences)),
    dense(real.patches, 1000, 5),
    dense(real.sift, 1000, 3),
    dense(real.sentences, 1000, 3),
    narrow("float16"),
    narrow("int8"),
    compared("200000 packed fingerprints of 1024 bits, 50 lone queries", 2, fingerprints),
    compared(_name(real.sift, 1, " half masked"), 3, masked),
    places("euclidean", 1, 1),
    places("euclidean", 1000, 1.5),
    places("haversine", 1, 5),
    places("haversine", 1000, 20),
    *(
        row(source)
        for source in (real.patches, real.sift, real.sentences, real.places)
        for row in (fit_time, fit_memory)
    ),
    compared("sift, the transformer's fit and one transform", 0.85, used_once),
    compared("periodic radius 3.5, 100000x3, building included", 1, periodic),
]
