"""References that outlive a call, with what the back ends derive from them."""

from __future__ import annotations

from typing import Any

from skdist._inputs.appending import Appender
from skdist._inputs.operand import Operand


class PreparedReferences:
    """Rows whose values have been checked, so that a call need not look at them again.

    Attributes
    ----------
    operand : all the rows. Appending replaces it with a longer one.
    first : the rows before any were appended. They set a metric's centre.
    is_eager : whether to build an index at once, and not when the searches so far have earned it.
    derived : what the back ends keep, each under keys of its own. It is never pickled.
    """

    def __init__(self, operand: Operand, is_eager: bool = False) -> None:
        self.operand = self.first = operand
        self.is_eager = is_eager
        self.derived: dict[Any, Any] = {}
        self.appender = Appender()

    def grow_to(self, operand: Operand) -> None:
        """Take rows that begin with the present ones."""
        old, new = self.operand.data, operand.data
        if (type(old), old.dtype) != (type(new), new.dtype):
            self.derived = {}
        self.operand = operand
