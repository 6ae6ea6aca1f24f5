"""Sphinx's settings. The source folder is the repository, so that the README is the first page."""

from pathlib import Path

import dask_rig

project, version = "dask-rig", dask_rig.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc, html_theme = "README", "furo"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "docs/*.md",
    "dropin/README.md",
    "tests/gpusim*/README.md",
]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3
# Docstrings are plain text, with `code` in single backquotes.
default_role = "literal"
autodoc_typehints = "none"


def add_contents(app, name, source):
    """In the order of the README's own table."""
    if name == root_doc:
        rows = source[0].partition("## Pages")[2].splitlines()
        pages = [row.partition("](")[2].partition(".md")[0] for row in rows if "](" in row]
        source[0] += "\n".join(["\n```{toctree}\n:hidden:\n", *pages, "```"])
    elif not name.startswith(("docs/", "CHANGELOG")):
        source[0] = "---\norphan: true\n---\n" + source[0]


def add_index(app, error):
    page = '<meta http-equiv="refresh" content="0; url=README.html">'
    Path(app.outdir, "index.html").write_text(page)


def setup(app):
    app.connect("source-read", add_contents)
    app.connect("build-finished", add_index)
