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
NAMES = [name for name in ours.__all__ if not name.startswith(("pairwise_", "paired_"))]


def against_namesake(name: str, dtype: str) -> Row:
    data = Data(dtype, 3000, 3000, *ROWS_OF.get(name, (128,)))

    def build() -> Comparison:
        from sklearn.metrics import pairwise as theirs

        X, Y = data.operands()
        return Comparison(
            lambda: getattr(ours, name)(X, Y),
            {"scikit-learn": lambda: getattr(theirs, name)(X, Y)},
            yardstick=matrix_product(X, Y),
        )

    return compared(f"{name} {data}", 1.0, build)


ROWS = [against_namesake(name, dtype) for name in NAMES for dtype in ("float32", "float64")]
