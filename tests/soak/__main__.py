"""Run the soak from a checkout, as ``python tests/soak``."""

import sys
from pathlib import Path

if __name__ == "__main__":
    tests = Path(__file__).resolve().parents[1]
    # This folder gives way to those from which the tests and the benchmarks are imported.
    sys.path[:1] = [str(tests), str(tests / "support"), str(tests.parent)]

    from soak.runner import main

    sys.exit(main(sys.argv[1:]))
