"""Sum up doc/benchmarks.json. Run this file to write the headline figures into README.md."""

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
    "Building an index": r"fitted: .*, fit$",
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
# The README shows these rows, each under the name by which people know the job.
HEADLINES = {
    "Euclidean matrix, 3,700 × 3,700 embeddings": "real: euclidean float32 3700x3700 sentences",
    "Manhattan matrix, 3,840 × 3,840 random rows": "core: cityblock float32 3840x3840x128",
    "10 nearest of 100,000 SIFT rows, 1,000 queries": "fitted: sift, 1000 queries",
    "The same, 50 queries one by one": "fitted: sift, 50 lone queries",
    "Grid search of a kNN classifier, 4,000 images": (
        "estimators: kNN classifier, grid search of 3 metrics and 3 k"
    ),
    "KNNImputer, 5,000 rows": "estimators: KNNImputer, 5000x40, a tenth missing",
    "DBSCAN, 12,000 embeddings": "estimators: DBSCAN, sentences, 12000 rows",
    "HDBSCAN, 5,000 image patches": "estimators: HDBSCAN, patches, 5000 rows",
    "Ward linkage, 9,000 SIFT rows": "linkage: ward, euclidean, sift, 9000 rows",
    "Silhouette, 15,000 SIFT rows": "reductions: silhouette SIFT 15000x128",
}
FIRST_CALLS = {
    "A small `cdist`": "a small cdist",
    "`fit` and one query, 12,000 embeddings": "fit and one query, cosine, 12000 sentences",
}
_WITHOUT_PEERS = {"cliffs", "dask", "graphs", "memory", "startup"}
_OURSELVES = r"skdist|easy twin|built-in|plain cdist|100 calls"
_LIBRARIES = {
    "SciPy": r"SciPy|KDTree",
    "scikit-learn-intelex": r".*intelex",
    "scikit-learn": r"scikit-learn|BallTree|cosine_similarity|HDBSCAN",
    "PyTorch": r"PyTorch",
    "faiss": r"faiss|Panorama",
    "fastcluster": r"fastcluster",
    "NumPy": r"NumPy",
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


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def _library(row: Row) -> str:
    return _first_match(_LIBRARIES, row["best_peer"], row["best_peer"])


def _peer_and_time(row: Row) -> str:
    return f"{_library(row)}, {_seconds(row['peers'][row['best_peer']])}"


def cells(job: str, rows: list[Row]) -> list[str]:
    ratios = [row["ratio"] for row in rows]
    peers = {_library(row) for row in rows}
    return [
        job,
        str(len(rows)),
        ", ".join(sorted(peers, key=str.lower)),
        f"**{_times(geometric_mean(ratios))}**",
        f"{_times(min(ratios))} to {_times(max(ratios))}" if len(rows) > 1 else "",
    ]


def _markdown_table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def headline_figures(run: dict[str, Any]) -> str:
    """Return the README's two tables, with the sentences that hold figures."""
    rows = {f"{row['group']}: {row['name']}": row for row in run["rows"]}
    warm_calls = []
    for job, key in HEADLINES.items():
        row = rows[key]
        ratio = f"**{_times(row['ratio'])}**"
        warm_calls.append([job, _seconds(row["ours"]), _peer_and_time(row), ratio])
    first_calls = []
    for job, name in FIRST_CALLS.items():
        cold = rows[f"startup: cold: {name}"]
        warm = rows[f"startup: warm: {name}"]
        first_calls.append(
            [job, _seconds(cold["ours"]), _seconds(warm["ours"]), _peer_and_time(warm)]
        )

    ratios = [row["ratio"] for row in filter(faces_a_peer, run["rows"])]
    n_won = sum(ratio > 1 for ratio in ratios)
    spread = f"from {_times(min(ratios))} to {_times(max(ratios))}"
    cpus = {f"{each['cores']} cores of {each['cpu']}" for each in run["machines"].values()}
    paragraphs = [
        f"These are calls after the first, on {' or '.join(sorted(cpus))}.\n",
        _markdown_table(["Job", "skdist", "Fastest other library", "Speed-up"], warm_calls),
        f"skdist is the fastest in {n_won} of all {len(ratios)} cases, which range {spread}.\n",
        "A first call compiles code, which is kept on disk. These times are of whole processes.\n",
        _markdown_table(["Script", "First run", "Later runs", "Other library"], first_calls),
    ]
    return "\n".join(paragraphs) + "\n"


def with_table(readme: str, run: dict[str, Any]) -> str:
    text = headline_figures(run)
    changed, count = _TABLE.subn(lambda _: text, readme)
    if not count:
        raise ValueError("README.md has lost the comments around its table of speeds.")
    return changed


if __name__ == "__main__":
    path = ROOT / "README.md"
    path.write_text(with_table(path.read_text(encoding="utf-8"), load()), encoding="utf-8")
