"""References that outlive a call, with what the back ends derive from them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Self

from skdist._inputs.operand import Operand


class Extensible(ABC):
    """Something derived from references, such as an index, that can follow added rows."""

    @abstractmethod
    def extended(self, operand: Operand) -> Self:
        """Return its like for rows that begin with the present ones. This one stays as it is."""


class PreparedReferences:
    """Rows whose values have been checked, so that a call need not look at them again.

    Attributes
    ----------
    operand : Operand
        All the rows.
    first : Operand
        The rows before any were appended. They set a metric's centre.
    is_eager : bool
        Whether the first search builds an index, and not the first for which it pays.
    derived : dict
        What the back ends keep, each under keys of its own. It is never pickled.
    fast_path : object or None
        What the fast path has found out about the last queries. It is stored as an attribute,
        because a look-up in ``derived`` is too slow for a lone query.
    """

    def __init__(self, operand: Operand, is_eager: bool = False) -> None:
        self.operand = operand
        self.first = operand
        self.is_eager = is_eager
        self.derived: dict[object, Any] = {}
        self.fast_path: Any = None

    def extended(self, operand: Operand, first: Operand) -> PreparedReferences:
        """Return the references for rows that begin with the present ones, which stay as they are.

        What was derived is carried over if it is ``Extensible`` and the rows are stored as before.
        """
        longer = PreparedReferences(operand, self.is_eager)
        longer.first = first
        old, new = self.operand.data, operand.data
        if type(old) is type(new) and old.dtype == new.dtype:
            # The items are listed first, as a search on another thread may add to them.
            for key, derived in list(self.derived.items()):
                if isinstance(derived, Extensible):
                    longer.derived[key] = derived.extended(operand)
        return longer
