"""The script that checks a real GPU must survive a bad first run."""

import sys

import pytest

import gpu_check
from gpu_check import Step


def python(name, code, seconds=60):
    return Step(name, seconds, [sys.executable, "-c", code])


GOOD = python("good", "print(*range(1000), sep='\\n')")
BAD = {
    "FAILED": python("bad", "print('so far'); 1 / 0"),
    "TIMED OUT": python("bad", "import time; print('so far'); time.sleep(60)", 2),
    "NOT RUN": Step("bad", 1, ["./so far no such program"]),
}


def test_it_passes_if_every_step_does(tmp_path):
    assert gpu_check.main(["--logs", str(tmp_path / "new")], [GOOD]) == 0
    assert (tmp_path / "new/good.log").read_text().split() == list(map(str, range(1000)))


@pytest.mark.parametrize("verdict", BAD)
def test_a_bad_first_step_loses_nothing(tmp_path, capsys, verdict):
    assert gpu_check.main(["--logs", str(tmp_path)], [BAD[verdict], GOOD]) == 1
    first, second = summary = capsys.readouterr().out.splitlines()[-2:]
    assert verdict in first
    assert "passed" in second
    assert (tmp_path / "summary.txt").read_text().splitlines() == summary
    assert "so far" in (tmp_path / "bad.log").read_text()


def test_a_sanitizer_that_refuses_the_device_has_not_run(tmp_path):
    step = python("memcheck", "exit('========= Error: Device not supported.')")
    assert gpu_check.run(step, tmp_path / "log") == "NOT RUN"


def test_steps_can_be_chosen(tmp_path, capsys):
    assert gpu_check.main(["good", "--logs", str(tmp_path)], [BAD["FAILED"], GOOD]) == 0
    assert not (tmp_path / "bad.log").exists()
    with pytest.raises(SystemExit):
        gpu_check.main(["other"], [GOOD])
    assert "choose from good" in capsys.readouterr().err


def test_each_step_has_room_for_a_cold_start_and_ends_within_eight_minutes():
    assert all(120 < step.seconds < 8 * 60 for step in gpu_check.STEPS)
