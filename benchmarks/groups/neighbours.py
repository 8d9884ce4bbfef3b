"""Exact search for the nearest rows."""

from benchmarks.data import Data
from benchmarks.workloads import neighbours

ROWS = [
    neighbours("euclidean", Data("float32", 2000, 50_000, 128), target=1.3),
    neighbours("euclidean", Data("float64", 2000, 50_000, 128), target=2.2),
    neighbours("euclidean", Data("float32", 2000, 50_000, 16), target=2.5),
    neighbours("cityblock", Data("float32", 500, 50_000, 128), target=3.5),
]
