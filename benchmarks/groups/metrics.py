"""The other metrics and kinds of input."""

import skdist
from benchmarks import accuracy
from benchmarks.comparison import Comparison, compared
from benchmarks.data import Data, distributions, globe, missing, packed, sparse
from benchmarks.workloads import matrix, matrix_product

USER_DATA = Data("float32", 3840, 3840, 128)


def user_cityblock() -> Comparison:
    X, Y = USER_DATA.operands()
    metric = skdist.Metric(lambda x, y: abs(x - y))
    return Comparison(
        lambda: skdist.cdist(X, Y, metric),
        {"built-in cityblock": lambda: skdist.cdist(X, Y, "cityblock")},
        accuracy.of_matrix(X, Y, "cityblock"),
        matrix_product(X, Y),
    )


ROWS = [
    matrix("canberra", Data("float64", 1000, 1000, 128), target=4),
    matrix("jensenshannon", Data("float32", 1000, 1000, 128, distributions), target=10),
    # No whole or half power, which a library could reduce to products and a root.
    matrix("minkowski", Data("float32", 1000, 1000, 128), target=7, p=2.7),
    matrix("haversine", Data("float64", 3000, 3000, 2, globe), target=15),
    matrix("nan_euclidean", Data("float64", 2000, 2000, 64, missing), target=6),
    matrix("jaccard", Data("uint8", 4000, 4000, 2048, packed), target=1.8, n_bits=2048),
    matrix("cosine", Data("float64", 4000, 4000, 30_000, sparse), target=2.5),
    matrix("cityblock", Data("float64", 4000, 4000, 30_000, sparse), target=50),
    compared(f"user's Metric {USER_DATA}", 0.9, user_cityblock),
]
