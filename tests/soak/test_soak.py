"""The soak runs, and reports a wrong result with the command that repeats it."""

import re

import numpy as np
import pytest

import skdist
from soak.jobs import JOBS
from soak.runner import main


def soak(job, *arguments):
    return main([*arguments, "--job", job, "--metric", "euclidean", "--generated"])


@pytest.mark.parametrize("job", JOBS)
def test_one_case_of_each_kind(job, capsys):
    status = soak(job, "--case", "0")
    output = capsys.readouterr().out
    assert status == 0, output
    assert f"Kinds of case: {job} 1" in output


def test_a_wrong_neighbour_is_reported_with_its_seed(monkeypatch, capsys):
    kneighbors = skdist.kneighbors

    def with_a_wrong_index(*args, **keywords):
        distances, indices = kneighbors(*args, **keywords)
        indices[-1, -1] = abs(indices[-1, -1] - 1)
        return distances, indices

    monkeypatch.setattr(skdist, "kneighbors", with_a_wrong_index)
    assert soak("nearest", "--minutes", "0", "--seed", "0") == 1
    output = capsys.readouterr().out
    assert "FAILED with seed 0: nearest" in output
    assert "1 cases, 1 failed" in output

    repeated = re.search("To repeat it: python tests/soak (.*)", output)[1].split()
    assert main(repeated) == 1
    monkeypatch.undo()
    assert main(repeated) == 0


def test_an_error_of_three_tolerances_is_reported(monkeypatch, capsys):
    pdist = skdist.pdist

    def inaccurate(*args, **keywords):
        distances = pdist(*args, **keywords)
        return distances * (1 + 3e-5 if distances.dtype == np.float32 else 1 + 3e-13)

    monkeypatch.setattr(skdist, "pdist", inaccurate)
    assert soak("condensed", "--case", "0") == 1
    assert "The condensed matrix is inaccurate" in capsys.readouterr().out
