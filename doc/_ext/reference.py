"""A page for each name in the public modules' ``__all__``, and the table of metrics."""

import ast
import inspect
import re
from importlib.util import find_spec
from pathlib import Path

from sphinx.application import Sphinx

import skdist
from markup import GENERATED, list_table, title, write
from skdist._metrics import METRICS
from skdist._metrics.spec import MetricSpec

# A name stands under the first heading whose pattern it matches.
SECTIONS = {
    "Classes": r"skdist\.[A-Z]",
    "Distances": r"skdist\.([cp]dist|\w+_distances(_chunked)?)$",
    "Neighbours, graphs and trees": r"skdist\.\w*(neighbors|argmin|tree|linkage)",
    "Reductions": r"skdist\.(pairwise_|silhouette)",
    "Gradients": r"skdist\.\w+_backward",
    "scikit-learn's distances and kernels": r"skdist\.pairwise\.",
    "PyTorch": r"skdist\.torch\.",
    "Utilities": r"",
}


def names_in_source(module: str) -> list[str]:
    """Read ``__all__`` without an import, as the manual builds without PyTorch."""
    body = ast.parse(Path(find_spec(module).origin).read_text(encoding="utf-8")).body
    lists = (node for node in body if ast.unparse(node).startswith("__all__ ="))
    return ast.literal_eval(next(lists).value)


def public_names() -> list[str]:
    return [
        *(f"skdist.{name}" for name in skdist.__all__ if not name.startswith("__")),
        *(f"skdist.pairwise.{n}" for n in skdist.pairwise.__all__ if n not in skdist.__all__),
        *(f"skdist.torch.{name}" for name in names_in_source("skdist.torch")),
    ]


def shown(path: str) -> str:
    """A name from a submodule keeps its whole path, or it would look like PyTorch's own."""
    return path if path.count(".") > 1 else path.removeprefix("skdist.")


def page(path: str) -> str:
    module, _, name = path.rpartition(".")
    text = title(shown(path), "=") + f".. currentmodule:: {module}\n\n"
    if not name[0].isupper():
        return text + f".. autofunction:: {name}\n"
    bases = [base for base in getattr(skdist, name).__mro__ if base.__module__.startswith("skdist")]
    own = {key: value for base in reversed(bases) for key, value in vars(base).items()}
    methods = [key for key, value in own.items() if key[0] != "_" and inspect.isroutine(value)]
    # scikit-learn adds these for its routing of metadata, with links into its own manual.
    methods = [key for key in methods if not re.fullmatch(r"set_\w+_request", key)]
    members = f"   :members: {', '.join(methods)}\n" if methods else ""
    return text + f".. autoclass:: {name}\n{members}"


def write_pages() -> None:
    sections = {heading: [] for heading in SECTIONS}
    for path in public_names():
        heading = next(key for key, pattern in SECTIONS.items() if re.match(pattern, path))
        sections[heading].append(path)
        write(f"api/{path}.rst", page(path))
    for stale in {path.stem for path in GENERATED.glob("api/*")} - {*public_names()}:
        (GENERATED / f"api/{stale}.rst").unlink()

    text = ""
    for heading, paths in sections.items():
        if paths:
            module = None if shown(paths[0]) == paths[0] else "skdist"
            text += title(heading, "-") + f".. currentmodule:: {module}\n\n"
            text += ".. autosummary::\n   :nosignatures:\n\n"
            text += "".join(f"   {shown(path)}\n" for path in paths)
            text += f"\n.. toctree::\n   :hidden:\n   :caption: {heading}\n\n"
            text += "".join(f"   /_generated/api/{path}\n" for path in paths) + "\n"
    write("reference.inc", text)


def metric_cells(record: MetricSpec) -> list[str]:
    notes = {
        "no gradient": not record.differentiable,
        "asymmetric": not record.symmetric,
        "can be negative": record.signed,
        "non-negative input": record.non_negative_input,
        "missing values": record.allows_nan,
        "mixed columns": record.takes_tables,
        "packed bits": "n_bits" in record.parameters,
    }
    return [
        f"**{record.name}**" + (f" ({', '.join(record.aliases)})" if record.aliases else ""),
        record.definition.replace("|", r"\|"),
        ", ".join(f"``{name}``" for name in record.parameters),
        ", ".join(note for note, holds in notes.items() if holds),
    ]


def generate(app: Sphinx) -> None:
    write_pages()
    heading = ["Metric (aliases)", "Definition", "Parameters", "Notes"]
    write("metrics.inc", list_table(heading, map(metric_cells, METRICS.values())))


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", generate)
