"""Checks and copies of a metric's parameters."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from skdist_kernels.expression import Expr, vector

WEIGHT = vector("w")


def as_floats(name: str, value: object) -> np.ndarray:
    """Return a parameter as a float64 copy, which later changes to the original do not reach."""
    try:
        array = np.asanyarray(value)
        if array.dtype.kind not in "cSUMm":  # NumPy would cast complex numbers, text and times.
            return np.asarray(np.ma.filled(array.astype(np.float64), np.nan))
    except OverflowError:
        raise ValueError(f"{name} holds a number that is too large for float64.") from None
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} must hold real numbers, got {value!r:.80}.")


def check_vector(name: str, value: object, n_features: int, *, finite: bool = True) -> np.ndarray:
    """Return a parameter that must have one non-negative number for each feature."""
    array = as_floats(name, value)
    if array.shape != (n_features,):
        raise ValueError(
            f"{name} must have one value for each feature, so shape ({n_features},), "
            f"got shape {array.shape}."
        )
    is_bad = np.isnan(array) | (array < 0)
    if finite:
        is_bad |= np.isinf(array)
    if is_bad.any():
        wanted = "finite and non-negative" if finite else "non-negative"
        index = is_bad.argmax()
        raise ValueError(f"{name} must be {wanted}, got {array[index]} at index {index}.")
    return array


def check_weights(w: ArrayLike | None, n_features: int) -> np.ndarray | None:
    return None if w is None else check_vector("w", w, n_features)


def check_relative_weights(
    w: ArrayLike | None, n_features: int, sklearn: bool
) -> np.ndarray | None:
    """Return the weights of a metric that sees only their ratios.

    They are scaled by a power of two, which is exact, so that float32 can hold them.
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
    _, exponent = np.frexp(w.max(initial=0))
    return np.ldexp(w, -exponent)


def weigh(term: Expr, weighted: bool) -> Expr:
    return WEIGHT * term if weighted else term
