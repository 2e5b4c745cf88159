"""`train --tensorboard`"""

from fastimagenet.reports.events import FLUSH_SECONDS, EventWriter, require_tensorboard
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.trackers.base import Logged, Outcome, Point, Tracker
from fastimagenet.training.callbacks import Metrics, Run


class TensorBoard(Tracker):
    name = "TensorBoard"
    remedy = "Make that a folder that can be written, or leave out --tensorboard."

    def __init__(self) -> None:
        super().__init__()
        require_tensorboard()
        self._events: EventWriter | None = None
        self._purge_step = 0

    def writes_in_run_folder(self, run: Run) -> bool:
        return True

    def open(self, run: Run) -> Logged:
        assert run.folder
        self._folder = RunFolder(run.folder).events_path
        self._folder.mkdir(exist_ok=True)
        self._has_events = any(self._folder.iterdir())
        return Logged()

    def to_backfill(self, earlier: list[Metrics]) -> list[Metrics]:
        """Purge from a little before the checkpoint, because a kill loses the events that were not yet flushed."""
        if earlier and self._has_events:
            unsure_from = earlier[-1]["hours"] - 2 * FLUSH_SECONDS / 3600
            self._purge_step = next(record["images_seen"] for record in earlier if record["hours"] >= unsure_from)
        return [record for record in earlier if record["images_seen"] >= self._purge_step]

    def send(self, point: Point) -> None:
        self._events = self._events or EventWriter(self._folder, self._purge_step)
        self._events.write(*point)

    def close(self, outcome: Outcome) -> None:
        if self._events:
            self._events.close()
