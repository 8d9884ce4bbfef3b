"""What a call decides before it reads any value, and the one cache of that."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from skdist._costs import CostTable, pop_costs, push_costs
from skdist._inputs.operand import is_narrow
from skdist._metrics import find_spec
from skdist._metrics.spec import AnyBoundMetric, Context, Params
from skdist._utils.cache_keys import Key, from_cache_key
from skdist._utils.options import FLOAT32, FLOAT64, check_options
from skdist_kernels.lazy import cached_property

Derived = TypeVar("Derived")


def result_dtype(asked: np.dtype | None, x: np.dtype, y: np.dtype) -> np.dtype:
    if asked is not None:
        return asked
    return FLOAT32 if is_narrow(x) and is_narrow(y) else FLOAT64


class Binding:
    """A metric with its parameters and the options, for operands of two dtypes and one width.

    ``sklearn`` says whether scikit-learn's conventions hold, and not SciPy's. ``options`` are the
    arguments of ``check_options``. ``params`` may be in the form of ``to_cache_key``.
    """

    def __init__(
        self,
        metric: Any,
        sklearn: bool,
        x_dtype: np.dtype,
        y_dtype: np.dtype,
        n_features: int,
        options: tuple[Any, ...],
        params: Params | Key,
    ) -> None:
        self.spec = find_spec(metric)
        self.params = from_cache_key(params) if isinstance(params, tuple) else params
        self.options, self.input_dtypes = check_options(*options), (x_dtype, y_dtype)
        self.dtype, self.n_features = result_dtype(self.options.dtype, x_dtype, y_dtype), n_features
        self.context = Context(n_features, self.dtype, sklearn, x_dtype.kind == y_dtype.kind == "b")
        self._derived: dict[Any, Any] = {}
        self.fast_path: Any = None  # It has no time for `derive`.

    @cached_property
    def metric(self) -> AnyBoundMetric:
        self.spec.check_names(self.params)
        return self.spec.build(self.context, **self.params)

    def derive(self, make: Callable[..., Derived], *arguments: Hashable) -> Derived:
        """Return ``make(self, *arguments)``, which is computed once and may hold no input."""
        key = make, *arguments
        if key not in self._derived:
            self._derived[key] = make(self, *arguments)
        return self._derived[key]


cached_binding = lru_cache(maxsize=256)(Binding)
"""It compares options by value alone, so their types must have been checked."""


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
