"""Sphinx's settings for `make docs`."""

project = "fastimagenet"
extensions = ["myst_parser"]
html_theme = "furo"
html_title = project
html_show_copyright = False
smartquotes = False  # or the -- of an option becomes a dash
myst_heading_anchors = 4  # GitHub's anchors, so that a link works both there and on the site
