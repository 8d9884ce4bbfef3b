"""Reference gradients, and the cases that have one."""

import numpy as np

import reference
from registry import ALL_CASES, PLAIN_CASES
from samples import normal

NO_GRADIENT = (*reference.COUNTS_AND_SETS, "gower", "spearman")
# Finite differences in longdouble are good to about 1e-11.
AGREEMENT = {np.float32: 2e-5, np.float64: 1e-9}
SMOOTH_CASES = [case for case in ALL_CASES if case.metric not in NO_GRADIENT]
SMOOTH_PLAIN_CASES = [case for case in PLAIN_CASES if case.metric not in NO_GRADIENT]


def interior(case, n, m, d, dtype=np.float64):
    """Return operands away from the zeros at which some metrics have no derivative."""
    XA, XB, params = case.operands(n, m, d, dtype)
    rng = np.random.default_rng(0)
    XA, XB = (np.where(X == 0, rng.uniform(0.5, 1, X.shape), X).astype(dtype) for X in (XA, XB))
    return XA, XB, params


def differences(function, grad, XA, XB):
    """Return the gradients of (grad * function(XA, XB)).sum() by central differences."""
    XA, XB = XA.astype(np.longdouble), XB.astype(np.longdouble)
    by_XA, by_XB, h = np.empty_like(XA), np.empty_like(XB), 2.0**-24
    for feature, step in enumerate(h * np.eye(XA.shape[1])):
        change = function(XA + step, XB) - function(XA - step, XB)
        by_XA[:, feature] = (grad * change).sum(axis=1) / (2 * h)
        change = function(XA, XB + step) - function(XA, XB - step)
        by_XB[:, feature] = (grad * change).sum(axis=0) / (2 * h)
    return by_XA, by_XB


def reference_gradients(grad, XA, XB, metric, **params):
    if "missing_values" in params:
        marker = params.pop("missing_values")
        XA, XB = (np.where(marker == X, np.nan, X) for X in (XA, XB))
    return differences(lambda A, B: reference.distances(A, B, metric, **params), grad, XA, XB)


def worked_example(case):
    """Return the arguments of a small backward pass, and its finite-difference gradients."""
    XA, XB, params = interior(case, 13, 11, 19)
    grad = normal(13, 11)
    return grad, XA, XB, params, reference_gradients(grad, XA, XB, case.metric, **params)


def assert_close(actual, expected, dtype=np.float64):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (dtype, wanted.shape)
        assert abs(got - wanted).max() <= AGREEMENT[dtype] * abs(wanted).max()
