"""A running loop's accounts: its table, its metrics, and the progress display."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fastimagenet.diagnostics.forecast import Forecast
from fastimagenet.evaluation.validation import Score
from fastimagenet.models.weight_files import Position
from fastimagenet.progress import Progress
from fastimagenet.runs.row import Row
from fastimagenet.schedule import Epoch
from fastimagenet.training.recorder import Recorder

log = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self,
        recorder: Recorder,
        progress: Progress,
        forecast: Forecast,
        epochs: Sequence[Epoch],
        position: Position,
        started: float,
    ) -> None:
        self._recorder, self._progress, self._forecast, self._epochs = recorder, progress, forecast, epochs
        self._origin = started - 3600 * position.hours
        self._lap_started = time.monotonic()
        self._seconds = Counter[str]()
        self._images, self._loss_sum, self._losses = 0, 0.0, 0
        self.rows = list(position.rows)

    @property
    def hours(self) -> float:
        return (time.monotonic() - self._origin) / 3600

    def begin(self, position: Position, earlier: Sequence[dict[str, Any]], **seconds: float) -> None:
        self._lap()
        self._recorder.begin(self.rows, earlier)
        done = 0
        for record in earlier:  # an epoch that is resumed midway still gets figures for the whole of it
            if (record["kind"], record["epoch"]) == ("steps", position.epoch):
                self._count(self._epochs[position.epoch], record["step"] - done, record["loss"], record["seconds"])
                done = record["step"]
        self._record("start", position.epoch, position.step, seconds=seconds)

    def trained(self, epoch: Epoch, done: int, steps: int, loss: float, waited: float, **counts: float) -> None:
        """The last `steps` steps, which make `done` of this epoch."""
        seconds = self._lap()
        split = {"data": waited, "compute": max(seconds - waited, 0.0)}
        speed = steps * epoch.global_batch / seconds
        shown = loss if math.isfinite(loss) else None
        self._count(epoch, steps, shown, split)
        self._forecast.trained(epoch, steps, seconds)
        left = self._forecast.seconds_left(epoch.number, done)
        figures = {"loss": shown, "images_per_second": speed, "seconds": split, "eta_seconds": left, **counts}
        self._record("steps", epoch.number, done, **_place(epoch, done), **figures)
        place = f"epoch {epoch.number} step {done}/{epoch.steps}"
        self._progress.show(
            f"{place}  {epoch.phase.size}px  loss {loss:.3f}  {speed:,.0f} img/s",
            self.hours / (self.hours + left / 3600),
            left,
        )

    def validated(self, epoch: Epoch, score: Score) -> None:
        seconds = self._lap()
        self._seconds.update({"validate": seconds})
        self._forecast.validated(epoch.phase, seconds)
        self.rows.append(Row(epoch.number, self.hours, score.top1, score.top5))
        if score.not_finite:
            log.warning("%d validation images gave NaN or infinite outputs, and count as wrong.", score.not_finite)
        self._recorder.add_row(self.rows)

    def saved(self) -> None:
        seconds = self._lap()
        self._seconds.update({"save": seconds})
        self._forecast.saved(seconds)

    def end_epoch(self, epoch: Epoch, skipped: int) -> None:
        if skipped:
            log.info("Epoch %d skipped %d steps whose gradients overflowed.", epoch.number, skipped)
        row = self.rows[-1] if epoch.validates else None
        training = self._seconds["data"] + self._seconds["compute"]
        self._record(
            "epoch",
            epoch.number,
            epoch.steps,
            **_place(epoch, epoch.steps),
            batch=epoch.phase.batch,
            loss=self._loss_sum / self._losses if self._losses else None,
            images_per_second=self._images / training if training else None,
            top1=row and row.top1,
            top5=row and row.top5,
            skipped_steps=skipped,
            seconds=dict(self._seconds),
            eta_seconds=self._forecast.seconds_left(epoch.number + 1, 0),
        )
        self._seconds.clear()
        self._images, self._loss_sum, self._losses = 0, 0.0, 0

    def _count(self, epoch: Epoch, steps: int, loss: float | None, seconds: dict[str, float]) -> None:
        self._seconds.update(seconds)
        self._images += steps * epoch.global_batch
        if loss is not None:
            self._loss_sum, self._losses = self._loss_sum + loss * steps, self._losses + steps

    def _lap(self) -> float:
        before, self._lap_started = self._lap_started, time.monotonic()
        return self._lap_started - before

    def _record(self, kind: str, epoch: int, step: int, **values: Any) -> None:
        self._recorder.add_record({"kind": kind, "epoch": epoch, "step": step, "hours": self.hours, **values})


def _place(epoch: Epoch, done: int) -> dict[str, Any]:
    return {
        "phase": epoch.phase_number,
        "size": epoch.phase.size,
        "images_seen": epoch.images_before + done * epoch.global_batch,
        "lr": epoch.rate(done - 1),
    }
