"""Image sets as users keep them, turned into one stream of (name, image bytes, class)."""

from fastimagenet.sources.base import Source, SourceImage, SplitSurvey, Survey
from fastimagenet.sources.detect import open_source

__all__ = ["Source", "SourceImage", "SplitSurvey", "Survey", "open_source"]
