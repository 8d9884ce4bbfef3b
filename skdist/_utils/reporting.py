"""Progress bars, and warnings that point at the user's own line."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_NO_BAR = nullcontext(lambda amount: None)


def progress_bar(shown: bool, total: int, unit: str = "pair") -> AbstractContextManager[Callable]:
    """Give a function that advances a bar, or does nothing if none is ``shown``."""
    return _bar(total, unit) if shown else _NO_BAR


@contextmanager
def _bar(total: int, unit: str) -> Iterator[Callable]:
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=unit, unit_scale=True) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))
        bar.update(total - bar.n)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("skdist", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
