"""The trackers that a run's options ask for."""

from fastimagenet.trackers.tensorboard import TensorBoard
from fastimagenet.training.callbacks import Callback
from fastimagenet.training.options import Options


def trackers_for(options: Options) -> list[Callback]:
    """A tracker whose library is missing is refused here, before the run begins."""
    return [TensorBoard()] if options.tensorboard else []
