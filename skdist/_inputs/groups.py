"""The labels that put rows into groups, and the small numbers that stand for them."""

from __future__ import annotations

import numbers

import numpy as np

from skdist._inputs.types import ArrayInput

Label = int | str
_MAX_LOOKED_UP = 64
"""So few labels are looked up one by one. More are first sorted, to find the distinct ones."""


def _missing_error(name: str, place: int) -> ValueError:
    return ValueError(f"{name} has a missing label at position {place}. Give every row a group.")


def _is_missing(label: object) -> bool:
    # pandas' NA has no truth value, so it is known by its name.
    return label is None or type(label).__name__ in ("NAType", "NaTType") or label != label


def _check_objects(labels: np.ndarray, name: str) -> None:
    """Raise unless the objects are all integers or all strings."""
    kinds = set(map(type, labels.flat))
    are_strings = all(issubclass(kind, str) for kind in kinds)
    if are_strings or all(issubclass(kind, numbers.Integral | np.bool_) for kind in kinds):
        return
    for place, label in enumerate(labels.flat):
        if np.ndim(label) == 0 and _is_missing(label):
            raise _missing_error(name, place)
    found = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise TypeError(f"{name} must hold only integers or only strings, got {found}.")


def as_labels(labels: ArrayInput, name: str) -> np.ndarray:
    """Return labels that are on the host as an array of integers, of strings or of such objects."""
    if np.ma.is_masked(labels):
        raise _missing_error(name, int(np.ma.getmaskarray(labels).argmax()))  # type: ignore[arg-type]
    # NumPy would turn the numbers in a mixed list into text, and large integers into floats.
    array = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    if array.ndim == 0:
        raise ValueError(f"{name} must have one label for each row, got {labels!r:.80}.")
    if array.dtype.kind not in "biuU":
        array = array.astype(object, copy=False)
        _check_objects(array, name)
    return array


def _distinct(labels: np.ndarray) -> tuple[list[Label], np.ndarray | None]:
    """Return some labels, and for each of the given ones its place among those, or None if same."""
    if labels.size <= _MAX_LOOKED_UP or labels.dtype == object:
        return labels.ravel().tolist(), None
    distinct, places = np.unique(labels.ravel(), return_inverse=True)
    return distinct.tolist(), places


class GroupNumbers:
    """Gives each label of the references a number, counted from 0. Labels match by value."""

    def __init__(self, labels: list[Label] | None = None) -> None:
        self._numbers = {label: number for number, label in enumerate(labels or [])}

    @property
    def labels(self) -> list[Label]:
        """The labels, in the order of their numbers."""
        return list(self._numbers)

    def learn(self, labels: np.ndarray, name: str) -> np.ndarray:
        """Return the number of each label. One that is new gets the next number."""
        distinct, places = _distinct(labels)
        self._check_kind(distinct, name)
        known = self._numbers
        found = [known.setdefault(label, len(known)) for label in distinct]
        return _spread(found, places, labels.shape)

    def look_up(self, labels: np.ndarray, name: str) -> np.ndarray:
        """Return the number of each label. All unknown ones share a number that no group has."""
        distinct, places = _distinct(labels)
        self._check_kind(distinct, name)
        known = self._numbers
        found = [known.get(label, len(known)) for label in distinct]
        return _spread(found, places, labels.shape)

    def _check_kind(self, labels: list[Label], name: str) -> None:
        """Raise if strings meet integers, since no two of those would ever match."""
        if not labels or not self._numbers:
            return
        known = next(iter(self._numbers))
        if isinstance(labels[0], str) != isinstance(known, str):
            raise TypeError(
                f"{name} has labels such as {labels[0]!r}, but the references have labels such as "
                f"{known!r}. Use integers for both, or strings for both."
            )


def _spread(found: list[int], places: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    numbers = np.array(found, np.int32)
    return (numbers if places is None else numbers[places]).reshape(shape)
