"""A group is a module in this folder with a list `ROWS`; nothing else needs to know of it."""

import pkgutil
from importlib import import_module

from benchmarks.row import Row


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def rows(name: str) -> list[Row]:
    return import_module(f"{__name__}.{name}").ROWS
