"""The command line of the 2018 fast.ai/DIUx scripts, as a recipe."""

from fastimagenet.legacy.recipes.flags import Flags
from fastimagenet.legacy.recipes.translate import translate

__all__ = ["Flags", "translate"]
