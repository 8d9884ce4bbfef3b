"""Write the tables and the charts that the pages include, into doc/_generated, before a build."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from sphinx.application import Sphinx

from benchmarks.report import format_error, format_figure
from skdist._metrics import METRICS
from skdist._metrics.spec import MetricSpec

Row = dict[str, Any]


def list_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [".. list-table::", "   :header-rows: 1", ""]
    for first, *rest in (heading, *rows):
        lines += [f"   * - {first}", *(f"     - {cell}" for cell in rest)]
    return "\n".join(lines) + "\n\n"


def metric_cells(record: MetricSpec) -> list[str]:
    notes = {
        "asymmetric": not record.symmetric,
        "can be negative": record.signed,
        "non-negative input": record.non_negative_input,
        "missing values": record.allows_nan,
        "mixed columns": record.takes_tables,
        "packed bits": "n_bits" in record.parameters,
    }
    return [
        f"**{record.name}**",
        record.definition.replace("|", r"\|"),
        ", ".join(f"``{name}``" for name in record.parameters),
        "yes" if record.differentiable else "no",
        ", ".join(note for note, holds in notes.items() if holds),
        ", ".join(record.aliases),
    ]


def metrics_table() -> str:
    heading = ["Metric", "Definition", "Parameters", "Gradient", "Notes", "Aliases"]
    return list_table(heading, map(metric_cells, METRICS.values()))


def benchmark_cells(row: Row) -> list[str]:
    peer, unit = row["best_peer"], row["unit"]
    return [
        row["name"],
        format_figure(row["ours"], unit),
        f"{peer}: {format_figure(row['peers'][peer], unit)}",
        f"**{row['ratio']:.2f}**",
        f"{row['target']:g}" + (" (short)" if row["ratio"] < row["target"] else ""),
        format_error(row["our_error"]),
        format_error(row["peer_errors"].get(peer)),
    ]


def benchmark_tables(run: dict[str, Any]) -> str:
    text = "Measured with " + ", ".join(map(" ".join, run["machine"].items())) + ".\n\n"
    heading = ["Workload", "skdist", "Against", "Ratio", "Target", "Error", "Its error"]
    for group, rows in groupby(run["rows"], lambda row: row["group"]):
        text += f".. rubric:: {group}\n\n" + list_table(heading, map(benchmark_cells, rows))
    return text


def benchmark_chart(rows: list[Row]) -> Figure:
    """A bar from 1 to the ratio for each row, but for the sweep and those that face a bound."""
    rows = [row for row in rows if row["group"] not in ("startup", "memory", "sweep")]
    places, ratios = range(len(rows)), [row["ratio"] for row in rows]
    figure = Figure(figsize=(10, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for place, row in enumerate(rows):
        label, end = f"{row['ratio']:.2f}× {row['best_peer']}", (max(row["ratio"], 1), place)
        axes.annotate(label, end, (4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the fastest peer's time over skdist's")
    axes.set(xlim=(min(*ratios, 1) / 1.3, max(*ratios, 1) * 6), ylim=(len(rows) - 0.3, -0.7))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(which="minor", labelbottom=False)
    axes.set_yticks(places, [row["name"] for row in rows], fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def generate(app: Sphinx) -> None:
    folder = Path(app.srcdir, "_generated")
    folder.mkdir(exist_ok=True)
    (folder / "metrics.rst").write_text(metrics_table(), encoding="utf-8")
    for path in Path(app.srcdir).glob("benchmarks*.json"):
        run = json.loads(path.read_text())
        (folder / f"{path.stem}.rst").write_text(benchmark_tables(run), encoding="utf-8")
        benchmark_chart(run["rows"]).savefig(folder / f"{path.stem}.png", dpi=110)


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", generate)
