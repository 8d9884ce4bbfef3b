"""The progress bar."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(shown: bool, total: int, unit: str = "pair") -> Iterator[Callable | None]:
    """Give a function that advances a bar, or None if there is to be no bar."""
    if not shown:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit=unit, unit_scale=True) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))
        bar.update(total - bar.n)
