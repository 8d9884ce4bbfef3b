"""Seeded data that suits each metric, and sample values for each parameter."""

from dataclasses import dataclass

import numpy as np

from reference import DISTRIBUTION_METRICS, MISSING_DATA_METRICS, SET_METRICS


def normal(*shape, dtype=np.float64, seed=0):
    """Return standard normal values."""
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def rows(metric, n, d, dtype=np.float64, seed=0):
    """Return n ordinary rows, between any two of which the metric is finite.

    Rows have d features, except under haversine, which takes exactly two.
    """
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d))
    holes = rng.random((n, d)) < 0.2
    holes[:, :1] = False
    if metric == "haversine":
        X = rng.uniform(-1, 1, (n, 2)) * [np.pi / 2, np.pi]
    elif metric == "hamming":
        X = rng.integers(0, 3, (n, d))
    elif metric in SET_METRICS:
        X = X > 0.2
        X[np.arange(n), rng.integers(0, d, n)] = True
    elif metric in ("kl_divergence", "aitchison"):
        X = abs(X) + 0.01
    elif metric in (*DISTRIBUTION_METRICS, "tanimoto"):
        X = np.where(holes, 0, abs(X))
    elif metric in MISSING_DATA_METRICS:
        X[holes] = np.nan
    elif metric == "spearman":
        X = np.where(holes, 0, X)
    elif metric in ("braycurtis", "canberra"):
        X = np.where(holes, 0, X + 1)
    return X.astype(dtype)


def _eighths(d):
    # Exact in float32, so that it does not matter whether a parameter is rounded.
    return np.random.default_rng(d).integers(4, 25, d) / 8


def _weights(d):
    w = _eighths(d)
    w[2::5] = 0
    return w


def _precision_matrix(d):
    coupling = np.full(d - 1, 0.125)
    return np.diag(_eighths(d)) + np.diag(coupling, 1) + np.diag(coupling, -1)


# These are always given: left out, they would be estimated from the other rows.
_LEARNED = {
    "V": _eighths,
    "VI": _precision_matrix,
    "ranges": lambda d: 2 * _eighths(d),
}
_OPTIONAL = {
    "p": lambda d: 2.5,
    "w": _weights,
    "boxsize": lambda d: 2 * _eighths(d),
    "squared": lambda d: True,
    "missing_values": lambda d: -7.0,
    "n_bits": lambda d: d,
}
SAMPLED_PARAMETERS = {*_LEARNED, *_OPTIONAL}


@dataclass(frozen=True)
class Case:
    """A metric, with the names of the parameters that it is given."""

    metric: str
    given: tuple[str, ...] = ()

    def __str__(self):
        return "+".join((self.metric, *self.given))

    def params(self, d):
        """Return the parameters for rows of d features."""
        return {name: (_LEARNED | _OPTIONAL)[name](d) for name in self.given}

    def rows(self, n, d, dtype=np.float64, seed=0):
        """Return rows that suit the parameters. Packed rows are always uint8."""
        X = rows(self.metric, n, d, dtype, seed)
        params = self.params(d)
        if "boxsize" in params:
            return X % params["boxsize"].astype(dtype)
        if "missing_values" in params:
            X[np.isnan(X)] = params["missing_values"]
        if "n_bits" in params:
            return np.packbits(X != 0, axis=1)
        return X

    def operands(self, n, m, d, dtype=np.float64, seed=0):
        """Return n rows, m other rows, and the parameters."""
        XA, XB = self.rows(n, d, dtype, 2 * seed), self.rows(m, d, dtype, 2 * seed + 1)
        return XA, XB, self.params(d)


def variants(metric, parameters):
    """Return the metric's plain case, then one case for each optional parameter."""
    # With its default p, minkowski would only repeat euclidean.
    plain = tuple(name for name in parameters if name in _LEARNED or name == "p")
    optional = [name for name in parameters if name in _OPTIONAL and name not in plain]
    return [Case(metric, plain), *(Case(metric, (*plain, name)) for name in optional)]


def _offset(dtype):
    return 3e4 if dtype == np.float32 else 1.7e9


def _either_side(X, rng):
    return rng.choice([-1, 1], (len(X), 1))


def _near_duplicates(X, rng, dtype):
    gaps = np.finfo(dtype).eps ** rng.random((len(X), 1))
    return rng.choice(X[:4], len(X)) + gaps * X


def _every_scale(X, rng, dtype):
    return X * float(np.finfo(dtype).max) ** rng.uniform(-0.9, 0.9, (len(X), 1))


def _outlier(X, rng, dtype):
    X[-1] *= _offset(dtype) ** 2
    return X


def _dominant_feature(X, rng, dtype):
    X[:, :1] += _offset(dtype) * _either_side(X, rng)
    return X


# Each turns standard normal rows into data on which some shortcut goes wrong.
GEOMETRIES = {
    "offset": lambda X, rng, dtype: X + _offset(dtype),
    "far_clusters": lambda X, rng, dtype: X + _offset(dtype) * _either_side(X, rng),
    "close_clusters": lambda X, rng, dtype: X + 1.7 * _either_side(X, rng),
    "duplicates": lambda X, rng, dtype: rng.choice(X[:6], len(X)) + 10,
    "near_duplicates": _near_duplicates,
    "outlier": _outlier,
    "dominant_feature": _dominant_feature,
    "huge": lambda X, rng, dtype: X * (np.finfo(dtype).max / 1e3),
    "huge_offset": lambda X, rng, dtype: (0.9 + X / 1e4) * np.finfo(dtype).max,
    "huge_squares": lambda X, rng, dtype: X * (np.finfo(dtype).max ** 0.5 / 7),
    "tiny": lambda X, rng, dtype: X * np.finfo(dtype).tiny,
    "tiny_squares": lambda X, rng, dtype: X * (np.finfo(dtype).tiny ** 0.5 / 7),
    "every_scale": _every_scale,
}


def awkward(geometry, n, m, d, dtype=np.float64, seed=0):
    """Return n and m rows from one cloud with the named geometry."""
    rng = np.random.default_rng(seed)
    X = GEOMETRIES[geometry](rng.standard_normal((n + m, d)), rng, dtype).astype(dtype)
    return X[:n], X[n:]


def _misaligned(X):
    buffer = np.empty(X.nbytes + 1, dtype=np.uint8)
    view = buffer[1:].view(X.dtype).reshape(X.shape)
    view[...] = X
    return view


def _read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


# Each returns the same values, laid out differently in memory.
LAYOUTS = {
    "fortran": np.asfortranarray,
    "row_step": lambda X: X.repeat(2, axis=-2)[..., ::2, :],
    "column_step": lambda X: X.repeat(3, axis=-1)[..., ::3],
    "reversed": lambda X: np.flip(np.flip(X).copy()),
    "byte_swapped": lambda X: X.astype(X.dtype.newbyteorder()),
    "misaligned": _misaligned,
    "read_only": _read_only,
}

# Rows, rows and features that lead to each of the library's routes.
PAIRS = (7, 9, 5)
FEW_QUERIES = (3, 53, 75)
NARROW_TILES = (29, 43, 7)
WIDE_TILES = (50, 53, 75)
THREADS = (400, 430, 70)
