"""Sphinx settings. Neither the build nor the pages need a network."""

import sys
from pathlib import Path

import skdist

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE / "_ext"), str(HERE.parent)]  # The extension imports benchmarks/.

project = "skdist"
author = "The skdist developers"
project_copyright = author
release = skdist.__version__

extensions = ["sphinx.ext.autodoc", "numpydoc", "generated"]
exclude_patterns = ["_build", "_generated"]

autodoc_mock_imports = ["torch"]
autodoc_typehints = "none"
numpydoc_show_class_members = False

html_theme = "alabaster"
html_theme_options = {
    "description": "Fast, accurate pairwise distances",
    "page_width": "1180px",
    "body_max_width": "none",
}
