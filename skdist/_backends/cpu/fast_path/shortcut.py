"""What a binding means for plain arrays, worked out once so that a small call need not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from skdist._backends.cpu.blocks import Workload
from skdist._backends.cpu.routes.direct import DirectRoute
from skdist._core.binding import Binding, cached_binding
from skdist._core.requests import Request
from skdist._costs import costs
from skdist._inputs.arrays import as_array
from skdist._inputs.dask_array import is_dask
from skdist._inputs.operand import DenseOperand
from skdist._metrics import PRECOMPUTED, MetricArgument
from skdist._metrics.exact_values import is_exact_in
from skdist._metrics.spec import Params
from skdist._utils.cache_keys import to_cache_key
from skdist._utils.options import FLOAT32, FLOAT64, OptionValues
from skdist_kernels.cpu.dense.row_loop import finite_loop


class Vjp(NamedTuple):
    """The request for a backward pass.

    Attributes
    ----------
    request : Request
        The request of the forward pass.
    wrt : str
        The inputs whose gradients are wanted: "x" for the first, and "y" for the second.
    grad : array-like
        The gradient with respect to the result of the forward pass.
    result : array-like or None
        That result, if the caller has kept it.
    """

    request: Request
    wrt: str
    grad: Any
    result: Any


def array_if_short_list(value: Any) -> Any:
    """Convert a short list of rows, as in ``cdist([point], rows)``. Leave all else as it is."""
    if type(value) is not list or len(value) > costs().fast_path.max_list_rows or is_dask(value):
        return value
    try:
        return as_array(value, "")
    except (TypeError, ValueError):
        return value


def _is_servable(binding: Binding) -> bool:
    """Return whether calls with this binding can do without the general path."""
    spec = binding.spec
    if not costs().fast_path.is_enabled or binding.options.device not in ("auto", "cpu"):
        return False
    if spec is PRECOMPUTED or spec.takes_tables:
        return False
    lacks_params = any(binding.params.get(name) is None for name in spec.parameters)
    if spec.fitter is not None and lacks_params:
        return False
    dtypes = binding.input_dtypes
    if all(dtype.kind in "biu" for dtype in dtypes):
        return True
    if binding.context.sklearn:
        # One kernel tests both inputs for NaN and infinity, and it reads only one dtype.
        return all(dtype == binding.dtype for dtype in dtypes)
    return all(dtype in (FLOAT32, FLOAT64) or dtype.kind in "biu" for dtype in dtypes)


class Shortcut:
    """The route of one binding, with the checks and conversions that its plain arrays need.

    Attributes
    ----------
    route : DirectRoute
        The direct route, which the general path takes too.
    workload : Workload
        The route's times for a pair and for a row.
    reads_values : bool
        Whether the metric looks at the rows before it measures them: to check them, to encode
        them, or to take a centre from them.
    converts_rows : bool
        Whether C-contiguous input needs a conversion or a preparation.
    takes_input_as_is : bool
        Whether C-contiguous input can go straight to a kernel, with no call to ``prepared``.
    max_tiny_pairs : int
        The most pairs of a matrix that goes straight to ``pair_loop``.
    limits, min_threaded_ns, min_guarded_rows, min_rescaled_pairs
        Parts of the table of costs, which would take too long to look up in each call.
    """

    def __init__(self, binding: Binding) -> None:
        spec = binding.spec
        x_dtype, y_dtype = binding.input_dtypes
        self.binding = binding
        self.spec = spec
        self.dtype = binding.dtype

        self.route = binding.derive(DirectRoute)
        self.param_buffer = self.route.param_buffer
        self.pair_loop: Callable[[tuple[Any, ...]], object] = self._run_pair_loop_first_time
        self.workload = Workload()
        self.workload.pair_ns = self.route.pair_ns
        self.workload.row_ns = self.route.row_ns

        must_be_finite = binding.context.sklearn and x_dtype.kind == "f"
        self._are_finite = finite_loop(self.dtype) if must_be_finite else None

        checks_dtype_only = spec.checks_dtype_only(binding.params)
        if checks_dtype_only:
            # Such a check holds for every call with this binding, so it runs now, on no rows.
            for dtype in binding.input_dtypes:
                spec.check_values(DenseOperand(np.empty((0, 1), dtype), ""), binding.params)
        has_own_check = spec.check_input is not None and not checks_dtype_only
        self._checks_values = has_own_check or spec.non_negative_input
        is_exact = is_exact_in(self.dtype, x_dtype) and is_exact_in(self.dtype, y_dtype)
        may_encode = spec.encode is not None and not is_exact
        self.reads_values = self._checks_values or may_encode or spec.samples_references

        self._prepare_x = self.route.prepare.for_c_order(x_dtype)
        self._prepare_y = self.route.prepare.for_c_order(y_dtype)
        self.converts_rows = self._prepare_x is not None or self._prepare_y is not None
        self.takes_input_as_is = not (must_be_finite or self.reads_values or self.converts_rows)

        table = costs()
        self.limits = table.fast_path
        self.min_threaded_ns = table.blocks.min_threaded_ns
        self.min_guarded_rows = table.forms.min_rows
        self.min_rescaled_pairs = table.forms.min_rescaled_pairs
        pairs_for_one_thread = int(self.min_threaded_ns / self.duration(1, 1, 1))
        self.max_tiny_pairs = min(self.limits.max_tiny_pairs, pairs_for_one_thread)

    def _run_pair_loop_first_time(self, arguments: tuple[Any, ...]) -> None:
        """Compile the pair loop, which then takes the place of this method."""
        self.pair_loop = self.route.pair_loop
        self.pair_loop(arguments)

    def duration(self, n: int, m: int, n_pairs: int) -> float:
        """Estimate the nanoseconds for ``n_pairs`` pairs of ``n`` rows and ``m`` columns."""
        return n_pairs * self.route.pair_ns + (n + m) * self.route.row_ns

    def prepared(
        self, X: ndarray, Y: ndarray, names: tuple[str, ...], only_load: bool = False
    ) -> tuple[ndarray, ndarray] | None:
        """Check the values of both inputs, and return their rows as the route takes them.

        The result is None if a value needs the general path. With ``only_load`` the rows are
        converted, but the metric's preparation is left to a guarded route.
        """
        if self._are_finite is not None:
            is_aligned = X.flags.aligned and Y.flags.aligned
            if not (is_aligned and self._are_finite((X.ravel("K"), Y.ravel("K")))):
                return None

        prepare_x = self._prepare_x
        prepare_y = self._prepare_y
        if only_load:
            prepare_x = prepare_y = self.route.prepare.load_on_host
        elif not (X.flags.carray and Y.flags.carray):
            prepare_x = prepare_y = self.route.prepare.of_array

        if self.reads_values:
            x_operand = DenseOperand(X, names[0])
            y_operand = x_operand if Y is X else DenseOperand(Y, names[-1])
            if not self._accepts_values(x_operand, y_operand):
                return None
            if self.spec.samples_references:
                prepare_x = prepare_y = self.route.prepare.centred_on(y_operand).of_array

        x = X if prepare_x is None else prepare_x(X)
        if Y is X:
            return x, x
        y = Y if prepare_y is None else prepare_y(Y)
        return x, y

    def _accepts_values(self, x: DenseOperand, y: DenseOperand) -> bool:
        """Return whether the metric reads the values as they are. Raise if it refuses them."""
        spec = self.spec
        params = self.binding.params
        if spec.encode is not None and spec.encode(x, y, self.dtype, params) != (x, y):
            return False
        if self._checks_values:
            spec.check_values(x, params)
            if y is not x:
                spec.check_values(y, params)
        return True


def find_shortcut(
    X: ndarray,
    Y: ndarray,
    n_features: int,
    metric: MetricArgument,
    sklearn: bool,
    params: Params,
    options: OptionValues,
) -> Shortcut | None:
    """Return the shortcut for a call on two arrays, or None if it needs the general path."""
    # The cache of bindings compares by value, so an option must have exactly the expected type.
    _, _, _, n_jobs, working_memory, progress = options
    if type(metric) is not str or progress is not False:
        return None
    if n_jobs is not None and type(n_jobs) is not int:
        return None
    if working_memory is not None:
        is_number = type(working_memory) in (int, float)
        if not (is_number and working_memory >= costs().fast_path.min_working_memory_mib):
            return None
    key = to_cache_key(params) if params else ()
    if key is None:
        return None

    try:
        binding = cached_binding(metric, sklearn, X.dtype, Y.dtype, n_features, options, key)
        shortcut = binding.fast_path
        if shortcut is None and _is_servable(binding):
            shortcut = binding.fast_path = Shortcut(binding)
    except (TypeError, ValueError):
        return None  # The general path raises this error too, but after any that come before it.
    return shortcut
