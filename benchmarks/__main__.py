"""Measure skdist beside its peers.

A ratio is the fastest peer's figure, or a stated bound, over skdist's: higher is better. An error
is the largest relative error on a sample of the result, against longdouble arithmetic. The exit
status is 1 if a row raised an exception; a row that is short of its target is only marked.
"""

import argparse
import sys
import traceback
from pathlib import Path

from benchmarks import groups, report
from benchmarks.row import Result, Row
from benchmarks.timing import Effort

DEFAULT_GROUPS = ["core", "metrics", "neighbours", "gradients", "startup"]
SECONDS_PER_LIBRARY = 5.0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "groups",
        nargs="*",
        metavar="GROUP",
        default=DEFAULT_GROUPS,
        help=f"any of {', '.join(groups.names())} (default: {', '.join(DEFAULT_GROUPS)})",
    )
    parser.add_argument("-k", metavar="SUBSTRING", default="", help="only rows with this in a name")
    parser.add_argument(
        "--long",
        action="store_true",
        help="add the long rows, and repeat every call in full; otherwise a library's runs of a "
        f"row end once they have taken {SECONDS_PER_LIBRARY:g} s",
    )
    parser.add_argument("--repeat", metavar="N", type=int, default=5, help="best of N (default: 5)")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.groups if name not in groups.names()]:
        parser.error(f"no group {unknown[0]!r}; choose from {', '.join(groups.names())}")
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1")
    return arguments


def select_rows(group: str, substring: str, long: bool) -> list[Row]:
    return [row for row in groups.rows(group) if substring in row.name and (long or not row.long)]


def main() -> int:
    arguments = parse_arguments()
    effort = Effort(arguments.repeat, float("inf") if arguments.long else SECONDS_PER_LIBRARY)
    selected = {name: select_rows(name, arguments.k, arguments.long) for name in arguments.groups}
    selected = {name: rows for name, rows in selected.items() if rows}
    if not selected:
        sys.exit(f"No row of {', '.join(arguments.groups)} has {arguments.k!r} in its name.")

    report.print_machine()
    results: dict[tuple[str, str], Result] = {}
    failures = 0
    for group, rows in selected.items():
        table = report.Table(group, [row.name for row in rows])
        table.print_heading()
        for row in rows:
            try:
                results[group, row.name] = row.measure(effort)
            except Exception:
                # One broken row should not cost the figures of all the others.
                failures += 1
                print(f"{row.name}: FAILED\n{traceback.format_exc()}", flush=True)
            else:
                table.print_row(row.name, results[group, row.name])
    report.print_summary(list(results.values()), failures)
    if arguments.json:
        report.write_json(arguments.json, results)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
