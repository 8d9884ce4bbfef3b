"""Progress bars, and warnings that point at the user's own line."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType

Report = Callable[[int], object]
"""Takes an amount of work that has just been finished."""

_NO_BAR = nullcontext(lambda amount: None)
_SKIPPED_PACKAGES = ("skdist", "torch")
"""A warning names no line of these. PyTorch's frames lie between ours in a call on tensors."""


def progress_bar(shown: bool, total: int, unit: str = "pair") -> AbstractContextManager[Report]:
    """Give a function that advances a bar, or does nothing if none is ``shown``."""
    return _bar(total, unit) if shown else _NO_BAR


@contextmanager
def _bar(total: int, unit: str) -> Iterator[Report]:
    """Show a bar that ends at ``total``, even if the reported amounts are only estimates."""
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=unit, unit_scale=True) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))
        bar.update(total - bar.n)


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that names the line at which the user called this package."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and _package_of(frame) in _SKIPPED_PACKAGES:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
