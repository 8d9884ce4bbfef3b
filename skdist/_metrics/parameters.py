"""Checks and copies of a metric's parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from skdist_kernels.expression import Expr, vector

WEIGHT = vector("w")


def as_floats(name: str, value: Any) -> np.ndarray:
    """A float64 copy, so that the caller may change their array afterwards."""
    try:
        array = np.asanyarray(value)
        if array.dtype.kind not in "cSUMm":
            return np.asarray(np.ma.filled(array.astype(np.float64), np.nan))
    except OverflowError:
        raise ValueError(f"{name} holds a number that is too large for float64.") from None
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} must hold real numbers, got {value!r:.80}.")


def check_vector(name: str, value: Any, n_features: int, *, finite: bool = True) -> np.ndarray:
    """One non-negative number for each feature."""
    array = as_floats(name, value)
    if array.shape != (n_features,):
        raise ValueError(
            f"{name} must have one value for each feature, so shape ({n_features},), "
            f"got shape {array.shape}."
        )
    bad = ~(array >= 0) | (np.isinf(array) & finite)
    if bad.any():
        wanted = "finite and non-negative" if finite else "non-negative"
        raise ValueError(f"{name} must be {wanted}, got {array[bad][0]} at index {bad.argmax()}.")
    return array


def check_weights(w: Any, n_features: int) -> np.ndarray | None:
    return None if w is None else check_vector("w", w, n_features)


def check_relative_weights(w: Any, n_features: int, sklearn: bool) -> np.ndarray | None:
    """For a metric that sees only their ratios: scaled, exactly, so that float32 can hold them.

    Under SciPy's conventions weights that are all zero pass, and the result is what SciPy's is.
    """
    w = check_weights(w, n_features)
    if w is None:
        return None
    if sklearn and not w.any():
        raise ValueError(
            "w is all zeros, but this metric divides by a weighted sum. Give at least one feature "
            "a positive weight."
        )
    return np.ldexp(w, -np.frexp(w.max(initial=0))[1])


def weigh(term: Expr, weighted: bool) -> Expr:
    return WEIGHT * term if weighted else term
