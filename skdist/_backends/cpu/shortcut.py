"""What a binding means for plain arrays, worked out once so that the fast path need not."""

from __future__ import annotations

from typing import Any

from numpy import empty, ndarray

from skdist._backends.common.expanded import guarded_formula, trial_rows
from skdist._backends.cpu.blocks import MIN_THREADED_NS
from skdist._backends.cpu.routes.direct import DirectRoute, GuardedRoute
from skdist._backends.cpu.routes.guarded import fastest_guarded
from skdist._backends.cpu.routes.rescaled import MIN_PAIRS
from skdist._core.binding import Binding, cached_binding
from skdist._core.problem import PDIST, Style
from skdist._costs import costs
from skdist._inputs.operand import DenseOperand
from skdist._metrics import PRECOMPUTED
from skdist._metrics.exact_values import is_exact_in
from skdist._metrics.spec import Params
from skdist._utils.cache_keys import to_cache_key
from skdist._utils.options import FLOAT32, FLOAT64, MIB
from skdist_kernels.cpu.dense.row_loop import finite_loop
from skdist_kernels.formula import Formula

ENABLED = True  # TRANSITIONAL: use changed_costs(fast_path={"is_enabled": False}).
_MIN_WORKING_MEMORY = 64
MAX_SCRATCH = 4 * MIB  # This is well within the margin of any working_memory.
_MAX_NS = 8_000_000  # Beyond this, the general path's finer blocks balance the threads better.
_MAX_TINY_PAIRS, _MIN_PAIRS_A_ROW = 200, 100


class Shortcut:
    """If the binding needs the general path, ``is_usable`` is false and little else is set."""

    def __init__(self, binding: Binding) -> None:
        spec, options, dtypes = binding.spec, binding.options, binding.input_dtypes
        self.binding, self.spec, self.dtype, self.is_usable = binding, spec, binding.dtype, False
        if options.device not in ("auto", "cpu") or spec is PRECOMPUTED:
            return
        if not costs().fast_path.is_enabled:
            return
        if not all(each in (FLOAT32, FLOAT64) or each.kind in "biu" for each in dtypes):
            return
        is_missing = any(binding.params.get(name) is None for name in spec.parameters)
        if spec.takes_tables or (spec.fitter and is_missing):
            return
        floats = [each for each in dtypes if each.kind == "f"]
        self.is_finite = None
        if binding.context.sklearn and floats:
            if floats != [self.dtype] * 2:
                return
            self.is_finite = finite_loop(self.dtype)
        self.route = route = binding.derive(DirectRoute)
        checks_dtype_only = spec.checks_dtype_only(binding.params)
        for each in dtypes if checks_dtype_only else ():
            spec.check_values(DenseOperand(empty((0, 1), each), ""), binding.params)
        has_check = spec.check_input and not checks_dtype_only
        self.checks_values = has_check or spec.non_negative_input
        may_round = spec.encode and not all(is_exact_in(self.dtype, each) for each in dtypes)
        self.reads_values = self.checks_values or may_round or spec.samples_references
        self.prepare_x, self.prepare_y = map(route.prepare.for_c_order, dtypes)
        self.is_ready = not any([self.is_finite, self.reads_values, self.prepare_x, self.prepare_y])
        self.max_tiny = min(_MAX_TINY_PAIRS, int(MIN_THREADED_NS / self.duration(1, 1, 1)))
        self.param_buffer, self.pair_loop, self.is_usable = route.param_buffer, self._compile, True

    def _compile(self, arguments: tuple[Any, ...]) -> None:
        self.pair_loop = self.route.pair_loop
        self.pair_loop(arguments)

    def duration(self, n: int, m: int, n_pairs: int) -> float:
        return n_pairs * self.route.pair_ns + (n + m) * self.route.row_ns

    def guarded(self, n_items: int, n: int, m: int) -> Formula | None:
        prepare, method = self.route.prepare, self.binding.options.method
        return guarded_formula(prepare.metric, method, n_items, n, m, prepare.width)

    def can_share(self, X: ndarray, Y: ndarray, style: Style, duration: float) -> bool:
        """Whether a job for several threads would gain nothing from the general path."""
        n, m = X.shape[-2], Y.shape[-2]
        # The rows are prepared all at once, on one thread.
        is_ready = not (self.prepare_x or self.prepare_y) and X.flags.carray and Y.flags.carray
        if duration > _MAX_NS or not (is_ready or n * m >= (n + m) * _MIN_PAIRS_A_ROW):
            return False
        may_be_symmetric = style is not PDIST and n == m and not (X[-1] != Y[-1]).any()
        return self.route.scratch_bytes(n, m) <= MAX_SCRATCH and not may_be_symmetric

    def defers(self, n: int, m: int) -> bool:
        """Whether :meth:`fastest` takes rows that are only loaded."""
        return self.route.prepare.deferred is not None and self.guarded(1, n, m) is not None

    def fastest(
        self, x: ndarray, y: ndarray
    ) -> tuple[DirectRoute | GuardedRoute, ndarray, ndarray]:
        """The route, and the rows in the form that it takes."""
        n, m, prepare = len(x), len(y), self.route.prepare
        formula = self.guarded(1, n, m)
        if formula is None and n * m < MIN_PAIRS:
            return self.route, x, y
        rows, columns = trial_rows(n, m, self.binding.n_features)
        method, samples = self.binding.options.method, (lambda: x[rows], lambda: y[columns])
        if guarded := fastest_guarded(prepare, method, n * m, formula, *samples):
            return guarded, x, y
        if not self.defers(n, m):
            return self.route, x, y
        mapped = prepare.of_array(x)
        return self.route, mapped, mapped if y is x else prepare.of_array(y)

    def prepared(self, X: ndarray, Y: ndarray, names: tuple[str, ...], loaded: bool = False) -> Any:
        """Check the values, and return the rows, prepared or just ``loaded``, or else None."""
        if self.is_finite and not (
            X.flags.aligned and Y.flags.aligned and self.is_finite((X.ravel("K"), Y.ravel("K")))
        ):
            return None
        map_x, map_y = self.prepare_x, self.prepare_y
        if loaded:
            map_x = map_y = self.route.prepare.load_on_host
        elif not (X.flags.carray and Y.flags.carray):
            map_x = map_y = self.route.prepare.of_array
        if self.reads_values:
            x, params = DenseOperand(X, names[0]), self.binding.params
            y = x if Y is X else DenseOperand(Y, names[-1])
            if self.spec.encode and self.spec.encode(x, y, self.dtype, params) != (x, y):
                return None
            for operand in dict.fromkeys((x, y)) if self.checks_values else ():
                self.spec.check_values(operand, params)
            if self.spec.samples_references:
                map_x = map_y = self.route.prepare.centred_on(y).of_array
        rows = map_x(X) if map_x else X
        return rows, rows if Y is X else map_y(Y) if map_y else Y


def find_shortcut(
    X: ndarray, Y: ndarray, width: int, metric: Any, sklearn: bool, params: Params, options: Any
) -> Shortcut | None:
    _, _, _, n_jobs, working_memory, progress = options
    if progress is not False or type(metric) is not str:
        return None
    if working_memory is not None and not (
        type(working_memory) in (int, float) and working_memory >= _MIN_WORKING_MEMORY
    ):
        return None
    key = to_cache_key(params) if params else ()
    if key is None or not (n_jobs is None or type(n_jobs) is int) or not ENABLED:
        return None
    try:
        binding = cached_binding(metric, sklearn, X.dtype, Y.dtype, width, options, key)
        shortcut = binding.fast_path
        if shortcut is None:
            shortcut = binding.fast_path = Shortcut(binding)
    except (TypeError, ValueError):
        return None
    return shortcut if shortcut.is_usable else None
