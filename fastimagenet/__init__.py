"""Fast, reproducible ImageNet training with progressive resizing. The names in `__all__` are the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from fastimagenet.errors import DivergedError, StoppedError, UserError

if TYPE_CHECKING:
    from fastimagenet.api import MultiLabelResult, Result, train
    from fastimagenet.data.loader.loader import Loader
    from fastimagenet.data.prepare import pack
    from fastimagenet.inference.evaluate import evaluate
    from fastimagenet.inference.predict import MultiLabelPrediction, Prediction, predict
    from fastimagenet.inference.validation import MultiLabelScore, Score
    from fastimagenet.models.trained import load_model
    from fastimagenet.recipe import Recipe
    from fastimagenet.training.callbacks import Callback, Run
    from fastimagenet.training.objective import TrainingBatch
    from fastimagenet.training.probe import ProbeResult, probe

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "DivergedError",
    "Loader",
    "MultiLabelPrediction",
    "MultiLabelResult",
    "MultiLabelScore",
    "Prediction",
    "ProbeResult",
    "Recipe",
    "Result",
    "Run",
    "Score",
    "StoppedError",
    "TrainingBatch",
    "UserError",
    "__version__",
    "evaluate",
    "load_model",
    "pack",
    "predict",
    "probe",
    "train",
]

# Importing torch takes seconds and most commands do without it, so each name is imported when it is first used.
_MODULES = {
    "Callback": "training.callbacks",
    "Loader": "data.loader.loader",
    "MultiLabelPrediction": "inference.predict",
    "MultiLabelResult": "api",
    "MultiLabelScore": "inference.validation",
    "Prediction": "inference.predict",
    "ProbeResult": "training.probe",
    "Recipe": "recipe",
    "Result": "api",
    "Run": "training.callbacks",
    "Score": "inference.validation",
    "TrainingBatch": "training.objective",
    "evaluate": "inference.evaluate",
    "load_model": "models.trained",
    "pack": "data.prepare",
    "predict": "inference.predict",
    "probe": "training.probe",
    "train": "api",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
