"""The binding, which holds what a call decides before it reads any value, and its one cache."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from skdist._costs import CostTable, pop_costs, push_costs
from skdist._inputs.operand import is_narrow
from skdist._metrics import MetricArgument, find_spec
from skdist._metrics.spec import AnyBoundMetric, Context, Params
from skdist._utils.cache_keys import Key, from_cache_key
from skdist._utils.options import FLOAT32, FLOAT64, OptionValues, check_options
from skdist_kernels.lazy import cached_property

Derived = TypeVar("Derived")

_MAX_CACHED_BINDINGS = 256


def result_dtype(asked: np.dtype | None, x_dtype: np.dtype, y_dtype: np.dtype) -> np.dtype:
    """Return the dtype of the arithmetic: the one asked for, or else the one for these inputs."""
    if asked is not None:
        return asked
    return FLOAT32 if is_narrow(x_dtype) and is_narrow(y_dtype) else FLOAT64


class Binding:
    """A metric with its parameters and the options, for operands of two dtypes and one width.

    Calls that agree in all of these share one binding, and with it their routes and kernels.

    Parameters
    ----------
    metric : str, Metric or callable
        The metric as the caller gave it.
    sklearn : bool
        Whether scikit-learn's conventions hold, and not SciPy's.
    x_dtype, y_dtype : dtype
        The dtypes of the two operands.
    n_features : int
        The number of columns of each operand.
    options : tuple
        The options, which are checked here.
    params : mapping or tuple
        The metric's parameters, perhaps in the form that ``to_cache_key`` gives them.

    Attributes
    ----------
    dtype : dtype
        The dtype of the arithmetic and of the result.
    context : Context
        What the metric may know of the call.
    fast_path : object or None
        What the fast path has derived from this binding. It is stored as an attribute, because a
        call to ``derive`` is too slow for the fast path.
    """

    def __init__(
        self,
        metric: MetricArgument,
        sklearn: bool,
        x_dtype: np.dtype,
        y_dtype: np.dtype,
        n_features: int,
        options: OptionValues,
        params: Params | Key,
    ) -> None:
        self.spec = find_spec(metric)
        self.params = from_cache_key(params) if isinstance(params, tuple) else params
        self.options = check_options(options)
        self.input_dtypes = (x_dtype, y_dtype)
        self.dtype = result_dtype(self.options.dtype, x_dtype, y_dtype)
        self.n_features = n_features
        self.context = Context(
            n_features=n_features,
            dtype=self.dtype,
            sklearn=sklearn,
            boolean=x_dtype.kind == "b" and y_dtype.kind == "b",
        )
        self.fast_path: Any = None
        self._derived: dict[Hashable, Any] = {}

    @cached_property
    def metric(self) -> AnyBoundMetric:
        """The metric, bound to its parameters. The first access checks those."""
        self.spec.check_names(self.params)
        return self.spec.build(self.context, **self.params)

    def derive(self, make: Callable[..., Derived], *arguments: Hashable) -> Derived:
        """Return ``make(self, *arguments)``, which is computed once and kept.

        The binding outlives the call, so the result must not refer to any input.
        """
        key = (make, *arguments)
        if key not in self._derived:
            self._derived[key] = make(self, *arguments)
        return self._derived[key]


cached_binding = lru_cache(maxsize=_MAX_CACHED_BINDINGS)(Binding)
"""Returns the shared binding for the arguments of ``Binding``, with ``params`` as a cache key.

The cache compares options by value, under which ``n_jobs=True`` equals ``n_jobs=1``. So the caller
must have checked their types.
"""


@contextmanager
def using_costs(table: CostTable) -> Iterator[None]:
    """Plan all calls with another table of costs, which is how tests reach a route with few rows.

    Bindings keep what they have derived from the table, so their cache is emptied both ways.
    """
    push_costs(table)
    cached_binding.cache_clear()
    try:
        yield
    finally:
        pop_costs()
        cached_binding.cache_clear()
