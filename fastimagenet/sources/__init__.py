"""Image sets as users keep them, turned into one stream of (name, image bytes, class)."""

from pathlib import Path

from fastimagenet.sources.base import Source, SourceImage, Survey
from fastimagenet.sources.folders import ClassFolders

__all__ = ["Source", "SourceImage", "Survey", "open_source"]


def open_source(location: str | Path) -> Source:
    return ClassFolders(Path(location))
