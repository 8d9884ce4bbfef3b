"""The MDS example, on fewer rows."""

import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "mds_embedding.py"


def test_the_stress_is_as_low_as_scikit_learns(tmp_path):
    figure = tmp_path / "mds.png"
    ours, theirs = runpy.run_path(str(EXAMPLE))["main"](str(figure), n_rows=300).values()
    assert ours <= theirs
    assert figure.read_bytes().startswith(b"\x89PNG")
