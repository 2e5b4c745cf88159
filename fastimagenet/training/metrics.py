"""A run's metrics: adding them up, and writing them to log.tsv, metrics.jsonl and stdout."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from fastimagenet.inference.validation import AnyScore, MultiLabelScore
from fastimagenet.models.weight_files import Position
from fastimagenet.recipe import Epoch
from fastimagenet.runs.metrics import ENDS_EARLY, TABLE_ROW, AnyRow, console_lines, measures_for
from fastimagenet.training.callbacks import Metrics
from fastimagenet.training.context import OpenRun

log = logging.getLogger(__name__)


@dataclass
class _EpochSoFar:
    seconds: Counter[str] = field(default_factory=Counter)
    steps: int = 0
    finite_steps: int = 0  # that count towards the loss
    loss_sum: float = 0.0
    score: AnyScore | None = None

    def add(self, steps: int, loss: float | None, seconds: dict[str, float]) -> None:
        self.seconds.update(seconds)
        self.steps += steps
        if loss is not None:
            self.finite_steps += steps
            self.loss_sum += loss * steps


class MetricsLog:
    """Every rank has one. Only the ranks that have the run folder write it, and only the first prints."""

    def __init__(self, context: OpenRun) -> None:
        self._context = context
        self._folder = context.checkpointer.folder
        self._rows = context.run.history
        self._measures = measures_for(context.store.multi_label)
        # Time spent on work that a crash threw away was still spent.
        hours = max([context.saved.position.hours, *(record["hours"] for record in context.saved.metrics)])
        self._origin = context.started - 3600 * hours
        self._lap_started = time.monotonic()
        self._epoch = _EpochSoFar()

    @property
    def hours(self) -> float:
        return (time.monotonic() - self._origin) / 3600

    def begin(self) -> None:
        """Drop the records that a resumed run will make again, and record this start."""
        context = self._context
        position = context.saved.position
        kept = [record for record in context.saved.metrics if _comes_before(record, position)]
        if self._folder:
            self._folder.write_metrics(kept)
        self._write_table(self._rows, header=True)
        for record in kept:  # an epoch that is resumed midway still gets figures for the whole of it
            if (record["kind"], record["epoch"]) == ("steps", position.epoch):
                self._epoch.add(record["step"] - self._epoch.steps, record.get("loss"), record["seconds"])
        place = {"kind": "start", "epoch": position.epoch, "step": position.step, "hours": self.hours}
        self.write(place | {"seconds": context.seconds_to_start()})
        self._lap()

    def of_steps(self, epoch: Epoch, done: int, steps: int, values: Mapping[str, float]) -> Metrics:
        """Return the record of the last `steps` steps, with which `done` of this epoch's are done."""
        waited = max(lap.waiting for lap in self._context.timer.lap_all_ranks())
        seconds = self._lap()
        split = {"data": waited, "compute": max(seconds - waited, 0.0)}
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._epoch.add(steps, finite["loss"], split)
        speed = steps * epoch.global_batch / seconds
        return finite | self._place("steps", epoch, done) | {"images_per_second": speed, "seconds": split}

    def add_validation(self, epoch: Epoch, score: AnyScore) -> None:
        self._epoch.seconds.update({"validate": self._lap()})
        self._epoch.score = score
        if score.not_finite:
            counted = "get no class" if isinstance(score, MultiLabelScore) else "count as wrong"
            log.warning("%d of the scored images gave NaN or infinite outputs, and %s.", score.not_finite, counted)
        figures = (getattr(score, each.key) for each in self._measures)
        self._rows.append(self._measures.row(epoch.number, self.hours, *figures))
        self._write_table(self._rows[-1:], header=False)

    def add_save(self) -> None:
        self._epoch.seconds.update({"save": self._lap()})

    def of_epoch(self, epoch: Epoch, skipped: int) -> Metrics:
        """Return the epoch's record. Its `seconds` go on counting until `end_epoch`, and so include its checkpoint."""
        if skipped:
            log.info("Epoch %d skipped %d steps whose gradients overflowed.", epoch.number, skipped)
        sums = self._epoch
        training = sums.seconds["data"] + sums.seconds["compute"]
        score = sums.score
        class_mean = "macro_f1" if self._context.store.multi_label else "mean_per_class"
        return self._place("epoch", epoch, epoch.steps) | {
            "batch": epoch.phase.batch,
            "loss": sums.loss_sum / sums.finite_steps if sums.finite_steps else None,
            "images_per_second": sums.steps * epoch.global_batch / training if training else None,
            **{each.key: score and getattr(score, each.key) for each in self._measures},
            "val_loss": score and score.loss,
            class_mean: score and getattr(score, class_mean),
            "skipped_steps": skipped,
            "seconds": sums.seconds,
        }

    def end_epoch(self, record: Metrics, stopping: bool) -> None:
        """A run that is `stopping` early ends with this epoch if it was validated."""
        validated = {TABLE_ROW: str(self._rows[-1])} if self._epoch.score else {}
        ends_early = {ENDS_EARLY: True} if validated and stopping else {}
        self.write(record | {"hours": self.hours} | validated | ends_early)
        self._epoch = _EpochSoFar()

    def write(self, record: Metrics) -> None:
        if self._folder:
            self._folder.append_metrics(record)

    def _lap(self) -> float:
        before = self._lap_started
        self._lap_started = time.monotonic()
        return self._lap_started - before

    def _place(self, kind: str, epoch: Epoch, done: int) -> Metrics:
        return {
            "kind": kind,
            "epoch": epoch.number,
            "step": done,
            "hours": self.hours,
            "phase": epoch.phase_number,
            "size": epoch.phase.size,
            "images_seen": epoch.images_before + done * epoch.global_batch,
            "lr": epoch.rate(done - 1),
        }

    def _write_table(self, new_rows: list[AnyRow], header: bool) -> None:
        flip_averaged = self._context.recipe.flip_average
        if self._folder:
            self._folder.write_table(self._rows, flip_averaged, self._measures)
        if self._context.world.is_main:
            print(*console_lines(new_rows, flip_averaged, header=header, measures=self._measures), sep="\n", flush=True)


def _comes_before(record: Metrics, position: Position) -> bool:
    """Whether the checkpoint at `position` holds the work of `record`, so that it will not be done again."""
    if record["kind"] == "epoch":
        return record["epoch"] < position.epoch
    return (record["epoch"], record["step"]) <= (position.epoch, position.step)
