"""Sphinx settings. Neither the build nor the pages need a network."""

import sys
from pathlib import Path

import skdist

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE / "_ext"), str(HERE.parent)]  # The extensions import benchmarks/.

project = "skdist"
author = "The skdist developers"
project_copyright = author
release = skdist.__version__

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "numpydoc",
    "gallery",
    "recorded",
    "reference",
]
exclude_patterns = ["_build"]
nitpicky = True
smartquotes = False  # They would curl the quotes in default="auto".

autodoc_mock_imports = ["torch"]
autodoc_typehints = "none"
autosummary_generate = False
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "pydata_sphinx_theme"
html_title = "skdist"
html_static_path = ["_static"]
html_css_files = ["skdist.css"]
html_show_sourcelink = False
html_sidebars = {page: [] for page in ("getting_started", "examples", "benchmarks", "architecture")}
html_theme_options = {
    "navbar_align": "left",
    "header_links_before_dropdown": 6,
    "show_toc_level": 2,
}
