"""Run each script of examples/, and show it with what it printed and drew."""

import ast
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from sphinx.application import Sphinx

from markup import GENERATED, ROOT, title, write

SECTION = """\
.. _example-{name}:

{title}{summary}

{figures}
.. code-block:: text

{output}

.. raw:: html

   <details><summary>The code</summary>

.. literalinclude:: /../examples/{name}.py

.. raw:: html

   </details>

"""


def run(script: Path) -> Path:
    """Give the folder that holds its output. A script runs again only once it has changed."""
    folder = GENERATED / "examples" / script.stem
    output = folder / "output.txt"
    if not output.exists() or output.stat().st_mtime < script.stat().st_mtime:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        command = [sys.executable, "-X", "utf8", script]
        output.write_bytes(subprocess.check_output(command, cwd=folder))
    return folder


def section(script: Path) -> str:
    folder = run(script)
    summary = ast.get_docstring(ast.parse(script.read_text(encoding="utf-8")))
    printed = (folder / "output.txt").read_text(encoding="utf-8").splitlines()
    return SECTION.format(
        name=script.stem,
        title=title(script.name, "-"),
        summary=summary,
        figures="".join(
            f".. image:: /_generated/examples/{script.stem}/{path.name}\n"
            f"   :alt: {summary.splitlines()[0]}\n\n"
            for path in sorted(folder.glob("*.png"))
        ),
        output=textwrap.indent("\n".join(x for x in printed if not x.startswith("Saved ")), "   "),
    )


def generate(app: Sphinx) -> None:
    scripts = sorted(ROOT.glob("examples/*.py"), key=lambda path: (path.stem != "demo", path))
    write("examples.inc", "".join(map(section, scripts)))


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", generate)
