"""Run the cases of the cross test, and check that nothing in the library stays out of them."""

import dataclasses
import importlib
import pkgutil
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import dask
import skdist
from costs import changed_costs
from cross import axes, calls
from cross.covering import axes_of, covering, tabulated
from cross.rules import RULES
from reference import assert_accurate
from skdist._core.filters import Filter
from skdist._core.requests import Request
from skdist._core.validation import as_operand_for
from skdist._inputs.operand import Operand
from skdist._metrics import METRICS, find_spec
from skdist._ops.pytorch.tensors import on_arrays
from skdist._utils.routes import RouteName
from skdist_kernels.folds import FOLD_RULES
from whole_range import STORED_DTYPES, domain_of, whole_range_rows


def needs_gpu(case):
    return case.engine.name == "cuda" or case.route.is_cuda or case.container.name == "gpu_array"


CASES = covering().cases


@pytest.fixture(autouse=True)
def dask_in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.parametrize("case", [case for case in CASES if not needs_gpu(case)], ids=str)
def test_on_the_host(case):
    calls.run(case)


@pytest.mark.parametrize("case", [case for case in CASES if needs_gpu(case)], ids=str)
def test_with_a_gpu(case, gpu):
    calls.run(case, gpu)


@pytest.mark.xfail(strict=True, reason="The oracle allows this error, as the manual lists it.")
def test_mahalanobis_keeps_the_digits_of_a_close_pair_far_from_the_centre():
    X = np.float32([[3e6 + 1, 3e6]])
    Y = np.float32([[0, 0], [1, 0], [0, 1], [3e6, 3e6]])
    VI = np.array([[2, 0.5], [0.5, 1]])
    assert_accurate(skdist.cdist(X, Y, "mahalanobis", VI=VI), X, Y, "mahalanobis", VI=VI)


@pytest.mark.xfail(strict=True, reason="The manual lists this underflow, and the cases avoid it.")
def test_kl_divergence_keeps_a_share_below_the_smallest_number():
    X, Y = np.float32([[1, 1]]), np.float32([[1e30, 1e-30]])
    assert_accurate(skdist.cdist(X, Y, "kl_divergence"), X, Y, "kl_divergence")


def test_all_values_that_can_meet_do():
    holders = {value: set() for values in axes.AXES.values() for value in values}
    for number, case in enumerate(CASES):
        for value in case:
            holders[value].add(number)
    assert not [value.name for value, numbers in holders.items() if not numbers]
    unmet = [
        sorted(value.name for value in meeting)
        for meeting in covering().meetings
        if not set.intersection(*(holders[value] for value in meeting))
    ]
    assert not unmet


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_a_rule_has_a_reason_and_an_effect_and_is_kept(rule):
    assert rule.__doc__
    assert not all(tabulated(rule)[0])
    assert all(rule(*(case[axis] for axis in axes_of(rule))) for case in CASES)


def names_of(values):
    return {value.name for value in values}


def subclasses_in(package, base):
    """Return the names of the subclasses that a package of the library defines."""
    for module in pkgutil.walk_packages(skdist.__path__, "skdist."):
        importlib.import_module(module.name)
    found, pending = set(), [base]
    while pending:
        children = pending.pop().__subclasses__()
        found |= {child.__name__ for child in children if child.__module__.startswith(package)}
        pending += children
    return found


def test_every_metric_is_on_its_axis():
    assert names_of(axes.METRIC_VALUES) >= set(METRICS)


def test_every_route_is_on_its_axis():
    assert names_of(axes.ROUTES) == set(RouteName.__members__)


def test_every_request_is_on_the_axis_of_results():
    abstract = {"Reduction", "RadiusSearch"}
    on_axis = {result.request for result in axes.RESULTS}
    assert on_axis == subclasses_in("skdist.", Request) - abstract


def test_every_fold_is_on_the_axis_of_results():
    assert names_of(each for each in axes.RESULTS if each.family == "fold") == set(FOLD_RULES)


def test_every_field_of_a_filter_is_on_its_axis():
    on_axis = {name for each in axes.FILTERS for name in each.fields}
    assert on_axis == {field.name for field in dataclasses.fields(Filter)}


def test_every_real_dtype_is_on_its_axis():
    codes = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]
    assert {np.dtype(code) for code in codes} <= set(STORED_DTYPES.values())


def test_every_kind_of_operand_comes_from_some_case(emulated):
    """Operands that a metric derives from these come with the axis of metrics."""
    made = set()

    def convert(spec, X):
        made.add(type(as_operand_for(spec, X, "X", batched=True)).__name__)
        return ()

    # Beside the container, only the dtype and these metrics bear on the kind of operand.
    deciding = ("gower", "function")
    distinct = {(c.container, c.stored, c.metric.name in deciding and c.metric): c for c in CASES}
    with changed_costs(**axes.CONTAINER_COSTS):
        for case in distinct.values():
            trial = calls.Trial(case, emulated)
            on_arrays(partial(convert, find_spec(trial.metric)), X=trial.X)
    abstract = {"MixedOperand"}
    assert made == subclasses_in("skdist._inputs.", Operand) - abstract


@pytest.mark.parametrize("name", STORED_DTYPES)
def test_the_rows_of_a_dtype_fill_its_range(name):
    dtype, domain = STORED_DTYPES[name], domain_of("euclidean", np.float64, 5)
    rows = whole_range_rows(dtype, (66, 5), domain, np.random.default_rng(0))
    assert rows.dtype == dtype
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        assert (rows.min(), rows.max()) == (limits.min, limits.max)
        assert np.histogram(rows.astype(float), 4, (limits.min, float(limits.max)))[0].min() > 10
    elif dtype.kind == "b":
        assert rows.any() and not rows.all()
    else:
        limits = ml_dtypes.finfo(dtype if name in ("float16", "bfloat16", "float32") else float)
        # In float64 the sum of five gaps must stay finite.
        largest = min(float(limits.max), np.finfo(float).max / 40)
        values = rows.astype(float)
        assert (values.min(), values.max()) == (-largest, largest)
        assert abs(values[values != 0]).min() < float(limits.tiny)
