"""Seeded operands. A source draws `count` rows of `d` features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numpy.random import Generator

Rows = Any  # A NumPy array, or a CSR array from a sparse source.


def uniform(rng: Generator, count: int, d: int) -> Rows:
    return rng.random((count, d))


def blobs(rng: Generator, count: int, d: int) -> Rows:
    """Ten clusters, shuffled: a expanded form cancels on the tenth of pairs within a cluster."""
    return rng.choice(rng.uniform(-10, 10, (10, d)), count) + rng.normal(size=(count, d))


def duplicates(rng: Generator, count: int, d: int) -> Rows:
    return rng.choice(uniform(rng, 5, d), count)


def digits(rng: Generator, count: int, d: int) -> Rows:
    from sklearn.datasets import load_digits

    return rng.choice(load_digits().data[:, :d], count)


def patches(rng: Generator, count: int, d: int) -> Rows:
    """Square colour patches of a photograph, so `d` is three times a square."""
    from sklearn.datasets import load_sample_image
    from sklearn.feature_extraction.image import extract_patches_2d

    side = round((d / 3) ** 0.5)
    image, seed = load_sample_image("china.jpg"), int(rng.integers(2**31))
    squares = extract_patches_2d(image, (side, side), max_patches=count, random_state=seed)
    return squares.reshape(count, d) / 255


def distributions(rng: Generator, count: int, d: int) -> Rows:
    rows = uniform(rng, count, d)
    return rows / rows.sum(axis=1, keepdims=True)


def globe(rng: Generator, count: int, d: int) -> Rows:
    """Latitudes and longitudes, in radians."""
    return rng.uniform([-np.pi / 2, -np.pi], [np.pi / 2, np.pi], (count, d))


def missing(rng: Generator, count: int, d: int) -> Rows:
    """A tenth of the entries are NaN."""
    return np.where(uniform(rng, count, d) < 0.1, np.nan, uniform(rng, count, d))


def truths(rng: Generator, count: int, d: int) -> Rows:
    return rng.integers(2, size=(count, d))


def levels(rng: Generator, count: int, d: int) -> Rows:
    return rng.integers(256, size=(count, d))


def packed(rng: Generator, count: int, d: int) -> Rows:
    """`d` random bits a row, eight to a byte."""
    return rng.integers(256, size=(count, d // 8))


def sparse(rng: Generator, count: int, d: int) -> Rows:
    """CSR, 0.3% filled."""
    return scipy.sparse.random_array((count, d), density=0.003, format="csr", random_state=rng)


def words(rng: Generator, count: int, d: int) -> Rows:
    """CSR counts of 150 words a row, whose frequencies follow Zipf's law as those of text do."""
    shares = 1 / np.arange(1, d + 1)
    drawn = rng.choice(d, 150 * count, p=shares / shares.sum())
    places = np.arange(count).repeat(150), drawn
    return scipy.sparse.coo_array((np.ones(len(drawn)), places), shape=(count, d)).tocsr()


@dataclass(frozen=True)
class Data:
    """`n` rows and `m` rows of `d` features. With `m=0` there is one operand, as for `pdist`."""

    dtype: str
    n: int
    m: int
    d: int
    source: Callable[[Generator, int, int], Rows] = uniform
    batch: int = 1
    fortran: bool = False

    def __str__(self) -> str:
        shape = "x".join(str(size) for size in (self.n, self.m, self.d) if size)
        notes = {
            self.source.__name__: self.source is not uniform,
            f"batch of {self.batch}": self.batch > 1,
            "Fortran": self.fortran,
        }
        return " ".join([self.dtype, shape, *(note for note, holds in notes.items() if holds)])

    def operands(self) -> tuple[Rows, Rows]:
        # One draw for both, so that they share their clusters and duplicates.
        rows = self.source(np.random.default_rng(0), self.batch * (self.n + self.m), self.d)
        split = self.batch * self.n
        return self._arrange(rows[:split]), self._arrange(rows[split:])

    def _arrange(self, rows: Rows) -> Rows:
        rows = rows.astype(self.dtype)
        if self.batch > 1:
            rows = rows.reshape(self.batch, -1, self.d)
        return np.asfortranarray(rows) if self.fortran else rows
