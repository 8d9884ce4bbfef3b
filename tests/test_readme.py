"""The README's figures are those of the recorded run."""

import re
import runpy
from pathlib import Path

from skdist._metrics import METRICS

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
summary = runpy.run_path(str(ROOT / "doc/_ext/summary.py"))


def test_the_table_of_speeds_is_that_of_the_recorded_run():
    assert summary["with_table"](README, summary["load"]()) == README, "Run doc/_ext/summary.py."


def test_the_summary_counts_every_row_that_faces_a_peer_and_no_other():
    rows = [
        dict(zip(["group", "name", "best_peer", "ratio", "unit"], row))
        for row in [
            ("new", "anything", "a new peer", 3, "s"),
            ("fitted", "sift, 50 lone queries", "Panorama", 8, "s"),
            ("fitted", "places, 50 lone queries", "KDTree 1", 0.5, "s"),
            ("fitted", "sift, fit's memory", "the bound", 9, "MiB"),
            ("metrics", "user's Metric", "built-in cityblock", 9, "s"),
            ("cliffs", "walk", "easy twin", 9, "s"),
        ]
    ]
    jobs = summary["by_job"](rows)
    assert [summary["cells"](job, found)[1:] for job, found in jobs.items()] == [
        ["2", "faiss, SciPy", "**2.0×**", "0.50× to 8.0×"],
        ["1", "a new peer", "**3.0×**", ""],
    ]


def test_the_number_of_metrics():
    assert re.findall(r"(\d+) metrics", README) == [str(len(METRICS))]


def test_the_links_lead_to_files_and_to_every_page():
    targets = {ROOT / target for target in re.findall(r"\]\((.+?)\)", README)}
    assert not [path for path in targets if not path.exists()]
    assert set(ROOT.glob("doc/*.rst")) - targets == {ROOT / "doc/guide.rst"}
