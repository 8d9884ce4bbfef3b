"""The manual's measured figures: tables and a chart of the run in doc/benchmarks.json."""

from itertools import groupby
from typing import Any

from matplotlib.figure import Figure
from sphinx.application import Sphinx

import summary
from benchmarks.report import format_error, format_figure
from markup import GENERATED, list_table, title, write
from summary import Row


def cells(row: Row) -> list[str]:
    peer, unit = row["best_peer"], row["unit"]
    target = f"{row['target']:g}" + (" (short)" if row["ratio"] < row["target"] else "")
    return [
        row["name"],
        _figure(row["ours"], unit),
        f"{peer}: {_figure(row['peers'][peer], unit)}",
        f"**{row['ratio']:.2f}**",
        target if row["target"] else "",
        format_error(row["our_error"]),
        format_error(row["peer_errors"].get(peer)),
    ]


def _figure(value: float, unit: str) -> str:
    return format_figure(value, unit).replace(" us", " µs").replace(" ", "\N{NO-BREAK SPACE}")


def group_table(rows: list[Row]) -> str:
    heading = ["Workload", "skdist", "Against", "Ratio", "Target", "Error", "Its error"]
    width = len(heading) if any(row["our_error"] is not None for row in rows) else -2
    return list_table(heading[:width], (cells(row)[:width] for row in rows))


def results(run: dict[str, Any]) -> str:
    groups = {key: list(rows) for key, rows in groupby(run["rows"], lambda row: row["group"])}
    by_machine: dict[str, list[str]] = {}
    for group in groups:
        described = ", ".join(map(" ".join, run["machines"][group].items()))
        by_machine.setdefault(described, []).append(group)
    text = "The machine and the versions for each group:\n\n"
    text += "".join(f"- {', '.join(names)}: {machine}.\n" for machine, names in by_machine.items())
    text += "\n"
    for group, rows in groups.items():
        text += title(group, "~") + group_table(rows)
    return text


def fit_table(rows: list[Row]) -> str:
    found = {row["name"]: row for row in rows if row["group"] == "fitted"}
    table = [
        [name.removesuffix(", fit"), _figure(row["ours"], "s"), _figure(kept["ours"], "MiB")]
        for name, row in found.items()
        if name.endswith(", fit") and (kept := found.get(f"{name}'s memory"))
    ]
    if not table:
        return "``make bench GROUP=fitted`` measures the time and the memory on real data.\n"
    heading = ["Rows", "Time of ``fit``", "Memory beside the rows"]
    return "On the :doc:`benchmarks' <benchmarks>` real data:\n\n" + list_table(heading, table)


def chart(jobs: dict[str, list[Row]]) -> Figure:
    """A line for each job, with a dot for each of its rows."""
    figure = Figure(figsize=(9.5, 1 + 0.33 * len(jobs)), layout="constrained")
    axes = figure.subplots()
    for place, rows in enumerate(jobs.values()):
        ratios = [row["ratio"] for row in rows]
        colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
        axes.scatter(ratios, [place] * len(rows), c=colours, alpha=0.7, linewidths=0, zorder=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the fastest peer's time over skdist's")
    axes.set_yticks(range(len(jobs)), jobs)
    axes.set_ylim(len(jobs) - 0.5, -0.5)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(which="minor", labelbottom=False)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def generate(app: Sphinx) -> None:
    run = summary.load()
    write("benchmarks.inc", results(run))
    jobs = summary.by_job(run["rows"])
    write("jobs.inc", list_table(summary.HEADING, map(summary.cells, jobs, jobs.values())))
    write("fit.inc", fit_table(run["rows"]))
    chart(jobs).savefig(GENERATED / "benchmarks.png", dpi=130)


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", generate)
