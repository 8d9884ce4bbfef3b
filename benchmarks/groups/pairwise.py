"""Each function of `skdist.pairwise` against its namesake in scikit-learn."""

from benchmarks.comparison import Comparison, compared
from benchmarks.data import Data, distributions, globe, missing
from benchmarks.row import Row
from benchmarks.workloads import matrix_product
from skdist import pairwise as ours

ROWS_OF = {
    "haversine_distances": (2, globe),
    "nan_euclidean_distances": (128, missing),
    "additive_chi2_kernel": (128, distributions),
    "chi2_kernel": (128, distributions),
}
ON_ONE_THREAD = {*ROWS_OF, "manhattan_distances", "laplacian_kernel"}
"""These spend their time outside BLAS, and use more cores only if they are called by name."""
NAMES = [name for name in ours.__all__ if not name.startswith(("pairwise_", "paired_"))]


def against_namesake(name: str, dtype: str) -> Row:
    data = Data(dtype, 3000, 3000, *ROWS_OF.get(name, (128,)))

    def build() -> Comparison:
        from sklearn.metrics import pairwise as theirs

        X, Y = data.operands()
        namesake = getattr(theirs, name)
        peers = {"scikit-learn": lambda: namesake(X, Y)}
        if name in ON_ONE_THREAD:
            by_name = theirs.pairwise_kernels if "kernel" in name else theirs.pairwise_distances
            metric = name.rpartition("_")[0]
            peers["scikit-learn n_jobs"] = lambda: by_name(X, Y, metric, n_jobs=-1)
        return Comparison(
            lambda: getattr(ours, name)(X, Y),
            peers,
            yardstick=matrix_product(X, Y),
        )

    return compared(f"{name} {data}", 1.0, build)


ROWS = [against_namesake(name, dtype) for name in NAMES for dtype in ("float32", "float64")]
