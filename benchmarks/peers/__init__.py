"""The other libraries, one module each, in their best configurations.

A module has a function for each job that its library can do, such as `matrix`, `condensed` or
`neighbours`. It yields a name and a call for each configuration worth trying, and nothing for
input that the library does not support. Wrapping an array as a tensor is left out of the call;
all work on its values is inside.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from benchmarks.timing import Call

Entries = Iterator[tuple[str, Call]]

GENERAL = ("scipy", "sklearn", "torch")
ALL = (*GENERAL, "faiss", "numkong")

# The metrics that are p-norms, for the libraries that know them only by p.
NORMS = {"cityblock": 1.0, "euclidean": 2.0, "chebyshev": float("inf")}


def calls(libraries: Sequence[str], job: str, *args: Any, **params: Any) -> dict[str, Call]:
    """Import `libraries`, and collect their ways of doing `job`."""
    modules = [import_module(f"{__name__}.{library}") for library in libraries]
    offers = [getattr(module, job) for module in modules if hasattr(module, job)]
    return dict(entry for offer in offers for entry in offer(*args, **params))
