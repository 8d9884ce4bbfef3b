"""The script that checks a real GPU."""

import sys

import gpu_check


def test_gpu_check_passes_only_if_every_step_does(capsys):
    def python(code, seconds=60):
        return gpu_check.Step(code, seconds, [sys.executable, "-c", code])

    assert sum(step.seconds for step in gpu_check.STEPS) < 8 * 60
    assert gpu_check.main([python("pass")] * 2) == 0
    missing = gpu_check.Step("missing", 1, ["./no such program"])
    for step, verdict in [
        (python("1 / 0"), "FAILED"),
        (python("import time; time.sleep(60)", 0.1), "TIMED OUT"),
        (missing, "NOT RUN"),
    ]:
        assert gpu_check.main([python("pass"), step]) == 1
        assert verdict in capsys.readouterr().out
