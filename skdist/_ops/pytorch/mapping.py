"""A call under ``vmap``, which runs either an item at a time or as one call with a batch axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from skdist._core.results import map_arrays
from skdist._ops.pytorch import compat

Outputs: TypeAlias = "Tensor | tuple[Tensor, ...]"
"""What a node returns."""

_N_ROW_AXES = 2  # After its batch axes, an operand has an axis of rows and one of features.


class Role(Enum):
    """How an argument of a node relates to the batch axes of the call."""

    ROWS = auto()
    """It has the shape of an operand: (..., rows, features)."""
    RESULT = auto()
    """It has the shape of the result, or one that broadcasts to that."""
    VECTOR = auto()
    """It holds a reduction's weights or offsets, with or without batch axes."""
    SHARED = auto()
    """It has no batch axes, so all items of a batch share it."""


@dataclass(frozen=True)
class MappedCall:
    """The arguments of a call that is mapped over ``size`` items.

    ``axes`` has the mapped axis of each argument, or None for one that all items share.
    """

    size: int
    axes: Sequence[int | None]
    arguments: Sequence[Any]

    def item_shape(self, position: int) -> list[int]:
        """Return the shape that the tensor at a position has for one item."""
        shape = list(self.arguments[position].shape)
        axis = self.axes[position]
        if axis is not None:
            del shape[axis]
        return shape

    def run_by_item(self, function: Callable[..., Outputs]) -> Outputs:
        """Call a function for each item, and stack its outputs along a new first axis."""
        if not self.size:
            raise ValueError("skdist cannot be mapped over an axis of length 0.")
        outputs = [function(*self._item(index)) for index in range(self.size)]
        if isinstance(outputs[0], tuple):
            return tuple(torch.stack(parts) for parts in zip(*outputs))
        return torch.stack(outputs)

    def _item(self, index: int) -> list[object]:
        return [
            argument if axis is None else argument.select(axis, index)
            for argument, axis in zip(self.arguments, self.axes)
        ]

    def as_batch(
        self, roles: Sequence[Role], n_result_axes: int, n_vector_axes: int, expand: bool
    ) -> list[object] | None:
        """Return the arguments of one call whose first batch axis is the mapped axis.

        Parameters
        ----------
        roles : sequence of Role
            The role of each argument.
        n_result_axes, n_vector_axes : int
            The number of axes that the result and the vector have after their batch axes.
        expand : bool
            Whether a tensor that is not mapped gets the whole length of the new axis, without a
            copy. Otherwise it gets length 1, and its gradient is summed over the items.

        Returns
        -------
        list or None
            None means that the arguments cannot form a batch, or that they are malformed. A call
            for each item then gives the result, or the error.
        """
        n_own_axes = {
            Role.ROWS: _N_ROW_AXES,
            Role.RESULT: n_result_axes,
            Role.VECTOR: n_vector_axes,
        }
        item_shapes = {}
        n_batch_axes = 0
        for position, role in enumerate(roles):
            argument = self.arguments[position]
            if role is Role.SHARED:
                if self.axes[position] is not None:
                    return None
            elif isinstance(argument, Tensor):
                item_shapes[position] = self.item_shape(position)
            elif role is Role.VECTOR:
                n_batch_axes = max(np.ndim(argument) - n_vector_axes, 0)
            elif argument is not None:
                return None

        arguments = list(self.arguments)
        for position, shape in item_shapes.items():
            role = roles[position]
            if role is Role.RESULT:
                continue
            if role is Role.VECTOR and len(shape) == 1 and n_vector_axes == 2:
                # Weights with one axis stand for one column, which a batch of them must spell out.
                arguments[position] = arguments[position].unsqueeze(-1)
                shape.append(1)
            if len(shape) < n_own_axes[role]:
                return None
            n_batch_axes = max(n_batch_axes, len(shape) - n_own_axes[role])

        for position, shape in item_shapes.items():
            n_missing = n_batch_axes + n_own_axes[roles[position]] - len(shape)
            if n_missing < 0:
                return None
            arguments[position] = self._with_leading_axis(
                arguments[position], self.axes[position], n_missing, expand
            )
        return arguments

    def _with_leading_axis(
        self, tensor: Tensor, axis: int | None, n_missing: int, expand: bool
    ) -> Tensor:
        """Put the mapped axis of a tensor first, and ``n_missing`` axes of length 1 after it.

        Batch axes broadcast from the right, so these line the mapped axes of all tensors up.
        """
        if axis is not None:
            tensor = tensor.movedim(axis, 0)
        elif expand:
            tensor = tensor.expand(self.size, *tensor.shape)
        else:
            tensor = tensor.unsqueeze(0)
        for _ in range(n_missing):
            tensor = tensor.unsqueeze(1)
        return tensor


def run_under_legacy_vmap(
    run_mapped: Callable[[MappedCall], Outputs], arguments: Sequence[Any], level: int
) -> Outputs:
    """Apply a ``vmap`` rule at a level of PyTorch's older vmap, which knows no such rules.

    ``run_mapped`` returns its outputs with the mapped axis first. ``compat`` describes that vmap.
    """
    size = 0
    axes: list[int | None] = []
    revealed = []
    for argument in arguments:
        if compat.legacy_vmap_level([argument]) == level:
            argument = compat.reveal_legacy_axis(argument, level)
            size = argument.shape[0]
            axes.append(0)
        else:
            axes.append(None)
        revealed.append(argument)
    outputs = run_mapped(MappedCall(size=size, axes=axes, arguments=revealed))
    return map_arrays(lambda output: compat.hide_legacy_axis(output, level), outputs)


def call_without_legacy_vmap(function: Callable[..., Outputs], *arguments: object) -> Outputs:
    """Call a function once, or once for each item if the older vmap has mapped an argument."""
    level = compat.legacy_vmap_level(arguments)
    if not level:
        return function(*arguments)

    def run_item(*item: object) -> Outputs:
        return call_without_legacy_vmap(function, *item)

    return run_under_legacy_vmap(lambda mapped: mapped.run_by_item(run_item), arguments, level)
