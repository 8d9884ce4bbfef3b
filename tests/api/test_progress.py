"""``progress=True`` shows a bar and changes nothing else."""

import pytest

import skdist
from helpers import FUNCTIONS, assert_same_bits, outputs
from samples import normal


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_bar_appears_only_on_request(function, capsys):
    X, Y = normal(2, 200, 70)
    expected = outputs(function, X, Y, working_memory=0.1)
    assert tuple(capsys.readouterr()) == ("", "")
    assert_same_bits(outputs(function, X, Y, working_memory=0.1, progress=True), expected)
    shown = capsys.readouterr()
    assert shown.out == ""
    # The last thing drawn tells whether the steps added up to the total.
    assert "100%|" in shown.err.rsplit("\r", 1)[-1]


@pytest.mark.parametrize(
    ("X", "metric"),
    [(normal(5, 30, 4), "euclidean"), (normal(9, 4), lambda x, y: 1.0)],
    ids=["batches", "python_function"],
)
def test_one_bar_covers_a_whole_call(X, metric, capsys):
    skdist.cdist(X, X, metric, progress=True)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1
    assert "100%|" in shown.rsplit("\r", 1)[-1]
