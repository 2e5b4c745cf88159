"""Turning matplotlib figures into files. No pyplot, so no backend is chosen and no window can open."""

import io
import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from fastimagenet.errors import UserError
from fastimagenet.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


def figure_format(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".png", ".svg"):
        raise UserError(f"A plot is written as PNG or SVG, and {path} is neither. End its name with .png or .svg.")
    return suffix[1:]


def render_figure(figure: "Figure", form: str) -> bytes:
    import matplotlib

    content = io.BytesIO()
    # Text stays text in an SVG, and equal figures give equal files.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastimagenet"}),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.filterwarnings("always", message="Glyph")
        figure.savefig(content, format=form, dpi=150, metadata={"Date": None} if form == "svg" else None)
    if form == "png" and any("Glyph" in str(each.message) for each in caught):
        log.warning("The plot's font lacks some letters of a name, and draws boxes. An SVG keeps them.")
    return content.getvalue()


def save_figure(figure: "Figure", path: Path) -> None:
    content = render_figure(figure, figure_format(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
