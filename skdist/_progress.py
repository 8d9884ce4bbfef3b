"""The progress bar."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_NO_BAR = nullcontext()


def progress_bar(
    shown: bool, total: int, unit: str = "pair"
) -> AbstractContextManager[Callable | None]:
    """Give a function that advances a bar, or None if there is to be no bar."""
    return _bar(total, unit) if shown else _NO_BAR


@contextmanager
def _bar(total: int, unit: str) -> Iterator[Callable]:
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=unit, unit_scale=True) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))
        bar.update(total - bar.n)
