"""Sphinx configuration. `sphinx-build docs site` also generates docs/reference/ from the source."""

import re
import sys
from pathlib import Path

import dcelib

sys.path.insert(0, str(Path(__file__).parent))
from generate_reference import write_reference

project = "dcelib"
release = dcelib.__version__
copyright = "the dcelib developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"dcelib {release}"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give each parameter's type, with its shape and unit
default_role = "code"
napoleon_use_ivar = True
highlight_language = "text"
smartquotes = False  # it would turn --flag into a dash


def rebase_repository_links(app, path, including_page, content):
    """Make an included README's links to files outside docs/ start from docs/."""
    content[0] = re.sub(r"\]\((?!docs/|https?:|#)", "](../", content[0])


def setup(app):
    write_reference(Path(app.srcdir, "reference"))
    app.connect("include-read", rebase_repository_links)
