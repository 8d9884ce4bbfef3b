"""Sum up doc/benchmarks.json by job. Run this file to write the table into README.md."""

import json
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).parents[2]
Row = dict[str, Any]

# A row counts for the first job whose pattern matches "group: name". A row of any other group
# counts under the group's name.
JOBS = {
    "Search of fitted real data, one query a call": r"fitted: (?!.*fingerprints).*lone",
    "Search of fitted real data, many queries": r"fitted: (?!.*fingerprints).*queries",
    "Search among groups, and counts": r"filters: ",
    "Building that index": r"fitted: .*, fit$",
    "kNN classifier and imputer": r"estimators: (kNN|KNN)",
    "DBSCAN and HDBSCAN": r"estimators: |clustering: .*HDBSCAN",
    "Hierarchical clustering": r"linkage: ",
    "Spanning trees": r"clustering: ",
    "Silhouette": r"reductions: .*silhouette",
    "Kernel sums and other reductions": r"reductions: ",
    "Euclidean and cosine matrices of real data": r"real: (?!.*uniform)",
    "Training losses, forward and backward": r"training: |gradients: forward",
    "Euclidean and cosine matrices of random data": r"real: |core: .*(euclidean|cosine)",
    "Matrices under other metrics": r"core: |metrics: ",
    "Search of random data, without a fit": r"neighbours: ",
    "Search of packed fingerprints, one query a call": r"fitted: .*fingerprints",
    "Radius search in a periodic box": r"fitted: periodic",
    "The functions of sklearn.metrics.pairwise": r"pairwise: ",
    "Comparing arrays": r"gradients: ",
    "A sweep of awkward shapes and tiny calls": r"sweep: ",
}
_WITHOUT_PEERS = {"cliffs", "dask", "graphs", "memory", "startup"}
_OURSELVES = r"skdist|built-in|plain cdist|100 calls"
_LIBRARIES = {
    "SciPy": r"SciPy|KDTree",
    "scikit-learn-intelex": r".*intelex",
    "scikit-learn": r"scikit-learn|BallTree|cosine_similarity|HDBSCAN",
    "PyTorch": r"PyTorch",
    "faiss": r"faiss|Panorama",
}
_TABLE = re.compile(r"(?s)(?<=<!-- speed -->\n).*(?=<!-- /speed -->)")
HEADING = ["Job", "Cases", "Fastest peers", "Ratio", "Range"]


def load() -> dict[str, Any]:
    return json.loads((ROOT / "doc" / "benchmarks.json").read_text(encoding="utf-8"))


def faces_a_peer(row: Row) -> bool:
    """Other rows hold skdist against a bound, against itself or against an approximate peer."""
    is_timed = row["unit"] == "s" and row["group"] not in _WITHOUT_PEERS
    return is_timed and not re.match(_OURSELVES, row["best_peer"])


def _first_match(patterns: dict[str, str], text: str, default: str) -> str:
    return next((key for key, pattern in patterns.items() if re.match(pattern, text)), default)


def by_job(rows: list[Row]) -> dict[str, list[Row]]:
    jobs: dict[str, list[Row]] = {job: [] for job in JOBS}
    for row in filter(faces_a_peer, rows):
        job = _first_match(JOBS, f"{row['group']}: {row['name']}", row["group"])
        jobs.setdefault(job, []).append(row)
    return {job: found for job, found in jobs.items() if found}


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1 else 1 if ratio < 10 else 0}f}×"


def cells(job: str, rows: list[Row]) -> list[str]:
    ratios = [row["ratio"] for row in rows]
    peers = {_first_match(_LIBRARIES, row["best_peer"], row["best_peer"]) for row in rows}
    return [
        job,
        str(len(rows)),
        ", ".join(sorted(peers, key=str.lower)),
        f"**{_times(geometric_mean(ratios))}**",
        f"{_times(min(ratios))} to {_times(max(ratios))}" if len(rows) > 1 else "",
    ]


def with_table(readme: str, run: dict[str, Any]) -> str:
    table = [HEADING, ["---"] * len(HEADING), *map(cells, *zip(*by_job(run["rows"]).items()))]
    cpus = {f"{each['cores']} cores of {each['cpu']}" for each in run["machines"].values()}
    machine = f"Measured on {' or '.join(sorted(cpus))}.\n\n".replace("znver", "AMD Zen ")
    text = machine + "".join(f"| {' | '.join(line)} |\n" for line in table) + "\n"
    changed, count = _TABLE.subn(lambda _: text, readme)
    if not count:
        raise ValueError("README.md has lost the comments around its table of speeds.")
    return changed


if __name__ == "__main__":
    path = ROOT / "README.md"
    path.write_text(with_table(path.read_text(encoding="utf-8"), load()), encoding="utf-8")
