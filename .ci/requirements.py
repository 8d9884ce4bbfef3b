"""Print the project's dependencies. With --lowest, each is pinned to its lower bound."""

import sys
import tomllib
from pathlib import Path

text = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
for requirement in tomllib.loads(text)["project"]["dependencies"]:
    print(requirement.replace(">=", "==") if "--lowest" in sys.argv else requirement)
