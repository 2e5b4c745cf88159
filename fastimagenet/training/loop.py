"""The training loop."""

import logging
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from fastimagenet.diagnostics.slowness import UsageMeter
from fastimagenet.errors import StoppedError, UserError
from fastimagenet.evaluation.validation import validate
from fastimagenet.loading.prefetch import Batch, Prefetcher
from fastimagenet.models.weight_files import Description, Position
from fastimagenet.runs.target import Target
from fastimagenet.schedule import Epoch, Phase, Recipe
from fastimagenet.training.checkpoints import CheckpointWriter
from fastimagenet.training.data import RunData
from fastimagenet.training.monitor import Monitor
from fastimagenet.training.step.precision import STRAIN_LIMIT
from fastimagenet.training.step.step import Step
from fastimagenet.training.stopping import StopRequest, Watchdog
from fastimagenet.training.timing import PassTimer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pace:
    log_every: int  # steps
    poll_every: int  # steps between asking all ranks whether to save or stop, for which the host waits for the device
    checkpoint_seconds: float


@dataclass
class Loop:
    recipe: Recipe
    step: Step
    data: RunData
    prefetcher: Prefetcher
    monitor: Monitor
    writer: CheckpointWriter
    describe: Callable[[Phase], Description]
    pace: Pace
    stop: StopRequest
    watchdog: Watchdog
    usage: UsageMeter
    after_step: Callable[[], None]
    _last_saved: float = field(default_factory=time.monotonic)

    def run(self, epochs: Sequence[Epoch], first_step: int) -> None:
        for epoch in epochs:
            if self._reached_target():
                break
            with PassTimer(self._take, self.step) as timer:
                self._train(epoch, first_step if epoch is epochs[0] else 0, timer)
            if epoch.validates:
                self._validate(epoch)
            skipped = self.step.scale.end_epoch()
            self._save(epoch, epoch.number + 1, 0)
            self.monitor.end_epoch(epoch, skipped)
        self.writer.wait()

    def _reached_target(self) -> bool:
        if not (self.recipe.stop_at and self.monitor.rows):
            return False
        target, row = Target.parse(self.recipe.stop_at), self.monitor.rows[-1]
        if reached := getattr(row, target.metric) >= target.percent:
            log.info(
                "Stopping: epoch %d reached %s%s.", row.epoch, target, ", flip-averaged" * self.recipe.flip_average
            )
        return reached

    def _validate(self, epoch: Epoch) -> None:
        step, planner, flips = self.step, self.data.validation[epoch.phase], self.recipe.flip_average
        with step.as_published():
            score = validate(step.network, planner, self._take, step.world, lambda: self.stop.asked, flip_average=flips)
        if score is None:
            self._save(epoch, epoch.number, epoch.steps)
            raise self._stopped(epoch, epoch.steps)
        if 2 * score.not_finite > score.images:  # before saving, so that the last checkpoint is a good one
            raise self._diverged(epoch, f"{score.not_finite} validation images gave NaN or infinite outputs")
        self.monitor.validated(epoch, score)

    def _train(self, epoch: Epoch, first_step: int, timer: PassTimer) -> None:
        scale, shards = self.step.scale, self.data.shards[epoch.phase]
        self.usage.restart()
        losses = []
        for done in range(first_step + 1, epoch.steps + 1):
            losses.append(self.step(epoch.steps_before + done - 1, epoch.rate(done - 1), shards, timer.take))
            self.after_step()
            stop, save = self._poll() if done % self.pace.poll_every == 0 else (False, False)
            if stop or save or done % self.pace.log_every == 0 or done == epoch.steps:
                self._log(epoch, done, losses, timer)
                losses = []
            if stop or save:
                self._save(epoch, epoch.number, done)
            if stop:
                raise self._stopped(epoch, done)
        # A short run could end before the strain builds up. A dynamic scale may still be finding its level.
        if scale.skipped - scale.skipped_before == epoch.steps and not (scale.dynamic and scale.value > 1):
            raise self._overflow(epoch)

    def _take(self) -> Batch:
        self.watchdog.beat()
        return self.prefetcher.take()

    def _poll(self) -> tuple[bool, bool]:
        """Whether any rank was told to stop, and whether any finds a checkpoint due."""
        world, due = self.step.world, time.monotonic() - self._last_saved >= self.pace.checkpoint_seconds
        stop, save = world.sum_(torch.tensor([self.stop.asked, due], dtype=torch.int32, device=world.device)).tolist()
        return stop > 0, save > 0

    def _log(self, epoch: Epoch, done: int, losses: list[torch.Tensor], timer: PassTimer) -> None:
        world, scale = self.step.world, self.step.scale
        mean = world.sum_(torch.stack(losses).mean()) / world.size
        loss, skipped, strain, value = torch.stack([mean, scale.skipped, scale.strain, scale.value]).tolist()
        waited = self.usage.lap(timer)
        self.monitor.trained(epoch, done, len(losses), loss, waited, skipped_so_far=int(skipped), loss_scale=value)
        self.writer.check()
        if strain >= STRAIN_LIMIT:
            raise self._overflow(epoch)

    def _save(self, epoch: Epoch, epochs_done: int, steps_done: int) -> None:
        position = Position(epoch=epochs_done, step=steps_done, hours=self.monitor.hours, rows=self.monitor.rows)
        self.writer.save(self.describe(epoch.phase), position, self.step.state())
        self._last_saved = time.monotonic()
        self.monitor.saved()

    def _stopped(self, epoch: Epoch, done: int) -> StoppedError:
        # torchrun ends a machine's ranks when the first of them exits, so none may before all have saved.
        self.step.world.from_each(self.writer.wait)
        log.info("Saved after step %d of epoch %d.", done, epoch.number)
        return StoppedError()

    def _overflow(self, epoch: Epoch) -> UserError:
        return self._diverged(
            epoch, f"gradients keep overflowing, and {int(self.step.scale.skipped)} steps were skipped"
        )

    def _diverged(self, epoch: Epoch, sign: str) -> UserError:
        newest = self.step.world.from_each(self.writer.newest)[0]
        remedy = f"Run again with another --out and {self.step.scale.advice()}"
        if newest:
            remedy += f". To go on from the last good checkpoint, add:\n  --continue-from {shlex.quote(newest)}"
        else:
            remedy += ". There is no checkpoint yet."
        return UserError(f"Stopped in epoch {epoch.number}: {sign}. {remedy}")
