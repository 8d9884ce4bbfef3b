"""The common metrics on dense rows, from tiny calls to wide ones."""

from benchmarks.data import Data, blobs
from benchmarks.workloads import condensed, matrix

ROWS = [
    matrix("euclidean", Data("float32", 3840, 3840, 3), target=1.8),
    matrix("euclidean", Data("float32", 3840, 3840, 16), target=1.5),
    matrix("euclidean", Data("float32", 3840, 3840, 128), target=1.0),
    matrix("euclidean", Data("float32", 1920, 1920, 768), target=1.0),
    matrix("euclidean", Data("float32", 3840, 3840, 128, blobs), target=0.7),
    matrix("euclidean", Data("float64", 3840, 3840, 3), target=3.5),
    matrix("euclidean", Data("float64", 3840, 3840, 128), target=1.7),
    matrix("euclidean", Data("float64", 1920, 1920, 768), target=1.1),
    matrix("cosine", Data("float32", 3840, 3840, 128), target=2.2),
    matrix("cityblock", Data("float32", 3840, 3840, 128), target=2.3),
    matrix("cityblock", Data("float64", 3840, 3840, 128), target=4.5),
    matrix("chebyshev", Data("float32", 3840, 3840, 128), target=9),
    matrix("euclidean", Data("float32", 64, 64, 32, batch=512), target=2),
    matrix("euclidean", Data("float32", 1, 50_000, 128), target=1.5),
    condensed("euclidean", Data("float64", 10, 0, 10), target=1.0),
    condensed("euclidean", Data("float64", 10, 0, 1000), target=1.0),
    condensed("euclidean", Data("float64", 1000, 0, 10), target=4),
    condensed("euclidean", Data("float64", 1000, 0, 1000), target=5),
    condensed("euclidean", Data("float64", 10_000, 0, 1000), target=5, long=True),
]
