"""A call that ``torch.compile`` does not look into.

Importing this module imports the compiler, which takes seconds. ``compat.untraced`` therefore
imports it only once the compiler is loaded. It is a module because the compiler runs an import as
it stands, whereas it would trace, and warn of, a function that made the wrapper on first use.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

Returned = TypeVar("Returned")


@torch.compiler.disable
def call_uncompiled(function: Callable[..., Returned], *arguments: object) -> Returned:
    return function(*arguments)
