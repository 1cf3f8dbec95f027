"""Sphinx's settings. `make docs` builds the site."""

from importlib.metadata import version as installed_version

project = "Paceline"
release = installed_version("paceline")
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
myst_heading_anchors = 3
default_role = "code"  # docstrings quote with single backticks
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True, "undoc-members": True}
