"""Fast, reproducible ImageNet training with progressive resizing."""

from typing import TYPE_CHECKING, Any

from fastimagenet.errors import UserError

if TYPE_CHECKING:
    from fastimagenet.loading.loader import Loader
    from fastimagenet.models.trained import load_model

__version__ = "0.1.0"
__all__ = ["Loader", "UserError", "__version__", "load_model"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and most commands do without it.
    if name == "Loader":
        from fastimagenet.loading.loader import Loader

        return Loader
    if name == "load_model":
        from fastimagenet.models.trained import load_model

        return load_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
