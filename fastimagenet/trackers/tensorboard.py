"""`train --tensorboard`"""

from fastimagenet.reports.events import EventWriter, require_tensorboard
from fastimagenet.training.callbacks import Callback, Metrics, Run


class TensorBoard(Callback):
    def __init__(self) -> None:
        require_tensorboard()
        self._events: EventWriter | None = None

    def on_start(self, run: Run) -> None:
        if run.folder:
            self._events = EventWriter(run.folder / "tensorboard", run.recipe.flip_average)

    def on_log(self, run: Run, metrics: Metrics) -> None:
        if self._events:
            self._events.write(metrics)

    on_epoch = on_log

    def on_end(self, run: Run) -> None:
        if self._events:
            self._events.close()

    def on_error(self, run: Run, error: BaseException) -> None:
        self.on_end(run)
