"""Draw the metric, the rows and the options of one case."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse

import skdist
from oracle import Oracle
from registry import ALL_CASES, PLAIN_CASES
from samples import LAYOUTS
from soak import data
from soak.data import pick
from whole_range import default_arithmetic, domain_of

# These have the most routes, and the most users.
_COMMON_METRICS = ("euclidean", "euclidean", "sqeuclidean", "cosine", "cosine", "cityblock")
_WIDTHS = (2, 3, 3, 5, 8, 16, 17, 24, 33, 64, 100, 257)
_MAX_VALUES = 3_500_000  # In one operand. The reference holds several longdouble copies of it.
_REFERENCE_TERMS = 2_000_000


@dataclass(frozen=True)
class Limits:
    """What the command line allows a case to draw."""

    metric: str | None = None
    has_real_data: bool = True


def _as_frame(rows):
    import pandas as pd

    return pd.DataFrame(rows)


_CONTAINERS = {"array": np.asarray, "csr": scipy.sparse.csr_array, "frame": _as_frame, **LAYOUTS}


class Case:
    """The random choices of one case. ``notes`` has those that a failure reports.

    Attributes
    ----------
    x, y : the rows as plain arrays. ``y`` is None for the distances among the rows of ``x``.
    X, Y : the same rows as the library gets them.
    """

    def __init__(self, seed, limits):
        self.rng = np.random.default_rng(seed)
        self.limits = limits
        self.notes = {}
        self._originals = []

    def pick(self, name, choices):
        """Return one of the choices, and note it."""
        self.notes[name] = pick(self.rng, choices)
        return self.notes[name]

    def size_between(self, low, high):
        """Return a whole number whose logarithm is uniform."""
        return round(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def draw_metric(self, without=()):
        """Choose a metric, with some of its parameters."""
        name = self.limits.metric
        if name is None and self.rng.random() < 0.6:
            name = pick(self.rng, _COMMON_METRICS)
        variants = PLAIN_CASES if self.rng.random() < 0.75 else ALL_CASES
        allowed = [each for each in variants if each.metric not in without]
        named = [each for each in allowed if each.metric == name]
        self.variant = self.pick("metric", named or allowed)
        self.metric = self.variant.metric

    def draw_rows(self, sizes, is_self=False, n_items=1, only_ordinary=False):
        """Choose the rows. Each of the ``sizes`` has a range for n and one for m."""
        n, m = (self.size_between(*each) for each in pick(self.rng, sizes))
        width = 2 if self.metric == "haversine" else pick(self.rng, _WIDTHS)
        domain = domain_of(self.metric, np.float64, width)
        real_sets = data.real_sets_for(self.variant, domain) if self.limits.has_real_data else []
        is_real = bool(real_sets) and self.rng.random() < 0.45 and not only_ordinary
        if is_real:
            source = pick(self.rng, real_sets)
            stored = data.REAL_SETS[source].load().dtype
            width = data.REAL_SETS[source].load().shape[1]
        elif only_ordinary:
            source, stored = "ordinary", np.dtype(pick(self.rng, [np.float32, np.float64]))
        else:
            source, stored = data.pick_generated(self.variant, self.rng)
        self._draw_dtype(stored, may_narrow=is_real or source == "whole range")

        most = _MAX_VALUES // width // n_items
        n, m = n_items * min(n, most), 0 if is_self else n_items * min(m, most)
        if is_real:
            rows = data.real_rows(source, n + m, self.rng)
        else:
            formula = "sqeuclidean" if "squared" in self.variant.given else self.metric
            domain = domain_of(formula, self.dtype, width)
            rows = data.generated_rows(
                source, stored, (n + m, width), self.variant, domain, self.rng
            )
        if "n_bits" in self.variant.given and self.options["dtype"] is None:
            self.dtype = default_arithmetic(rows.dtype)
        self.params = self.variant.params(width)
        self.x, self.y = rows[:n], None if is_self else rows[n:]
        self.notes |= {"data": source, "stored": rows.dtype.name, "n, m, d": (n, m, width)}

    def _draw_dtype(self, stored, may_narrow):
        requested = [None, None, None, np.float64] + [np.float32] * may_narrow
        self.options = {"dtype": self.pick("dtype", requested)}
        self.dtype = np.dtype(self.options["dtype"] or default_arithmetic(stored))

    def draw_container(self, only_arrays=False):
        """Choose how the rows are passed, and the options that change no result."""
        stored, source = self.x.dtype, self.notes["data"]
        names = ["array"] * 10
        if stored.kind in "biuf" and stored != np.longdouble:
            names += list(LAYOUTS)
            if not only_arrays and self.metric != "gower":
                names += ["frame"]
            is_sparse = source in data.REAL_SETS and data.REAL_SETS[source].is_sparse
            if not only_arrays and stored != np.float16:
                names += ["csr"] * (60 if is_sparse or source == "mostly zeros" else 1)
        self.contain = _CONTAINERS[self.pick("container", names)]
        self.X = self.contain(self.x)
        self.Y = None if self.y is None else self.contain(self.y)
        self.options |= self.draw_resources()
        self.notes |= self.options
        self._originals = [(each, each.copy()) for each in (self.x, self.y) if each is not None]

    def draw(self, sizes, is_self=False, without=()):
        """Choose the metric, the rows and their container, and return the oracle for them."""
        self.draw_metric(without)
        self.draw_rows(sizes, is_self)
        self.draw_container()
        return self.oracle(self.x, self.y)

    def draw_resources(self):
        """Return options that may change the time of a call, but not its bits."""
        return {
            "n_jobs": pick(self.rng, [None, None, 1, 2, 5, 16]),
            "working_memory": pick(self.rng, [None, None, None, None, 1, 16, 500]),
        }

    @property
    def keywords(self):
        """The metric, its parameters and the options, as the functions take them."""
        return {"metric": self.metric, **self.params, **self.options}

    @property
    def estimator_keywords(self):
        """The same, as the estimators take them."""
        params = dict(self.params)
        power = {"p": params.pop("p")} if "p" in params else {}
        return {"metric": self.metric, "metric_params": params or None, **power, **self.options}

    def oracle(self, x, y, max_terms=_REFERENCE_TERMS):
        """Return the oracle for some rows, under this case's metric."""
        direct = partial(self._direct_rows, x, x if y is None else y)
        has_zero_diagonal = self.metric != "neg_inner_product"
        return Oracle(
            x, y, self.metric, self.params, self.dtype, direct, max_terms, has_zero_diagonal
        )

    def _direct_rows(self, x, y, rows):
        options = {"metric": self.metric, "method": "direct", "dtype": self.dtype, **self.params}
        if self.notes["container"] != "csr":
            return skdist.pairwise_distances(x[rows], y, **options)
        # The bits for sparse rows may depend on the other rows.
        return skdist.pairwise_distances(self.contain(x), self.contain(y), **options)[rows]

    def check_inputs_are_unchanged(self):
        for rows, original in self._originals:
            is_same = (rows == original) | (original != original)
            assert is_same.all(), "A call changed its input"
