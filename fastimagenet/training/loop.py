"""The training loop."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fastimagenet.errors import UserError
from fastimagenet.loading.prefetch import Prefetcher
from fastimagenet.results.run_folder import RunFolder
from fastimagenet.schedule import Epoch, Phase
from fastimagenet.training.checkpoints import CheckpointWriter, Description, Position, checkpoint_paths
from fastimagenet.training.data import RunData
from fastimagenet.training.evaluation import validate
from fastimagenet.training.monitor import Monitor
from fastimagenet.training.precision import STRAIN_LIMIT
from fastimagenet.training.step import Step
from fastimagenet.training.timing import WaitTimer


@dataclass
class Loop:
    step: Step
    data: RunData
    prefetcher: Prefetcher
    monitor: Monitor
    folder: RunFolder
    writer: CheckpointWriter
    describe: Callable[[Phase], Description]
    log_every: int

    def run(self, epochs: Sequence[Epoch], first_step: int) -> None:
        for epoch in epochs:
            skipped = self._train(epoch, first_step if epoch is epochs[0] else 0)
            score = validate(
                self.step.network, self.data.validation[epoch.phase], self.prefetcher.take, self.step.world
            )
            self.monitor.validated(epoch, score)
            self._save(epoch.phase, epoch.number + 1, 0)
            self.monitor.end_epoch(epoch, skipped)
        self.writer.wait()

    def _train(self, epoch: Epoch, first_step: int) -> int:
        """Returns how many steps were skipped."""
        scale, shards = self.step.scale, self.data.shards[epoch.phase]
        timer = WaitTimer(self.prefetcher.take, self.step.world.device)
        skipped_before = int(scale.skipped)
        losses = []
        for index in range(first_step, epoch.steps):
            losses.append(self.step(epoch.steps_before + index, epoch.rate(index), shards, timer.take))
            if (index + 1) % self.log_every == 0 or index + 1 == epoch.steps:
                self._log(epoch, index + 1, losses, timer)
                losses = []
        skipped = int(scale.skipped) - skipped_before
        # A short run could end before the strain builds up. A dynamic scale may still be finding its level.
        if skipped == epoch.steps and not (scale.dynamic and scale.value > 1):
            raise self._overflow(epoch)
        return skipped

    def _log(self, epoch: Epoch, done: int, losses: list[torch.Tensor], timer: WaitTimer) -> None:
        """The only place in an epoch where the host waits for the device."""
        world, scale = self.step.world, self.step.scale
        mean = world.sum_(torch.stack(losses).mean()) / world.size
        loss, skipped, strain, value = torch.stack([mean, scale.skipped, scale.strain, scale.value]).tolist()
        self.monitor.trained(epoch, done, len(losses), loss, timer.lap(), skipped_so_far=int(skipped), loss_scale=value)
        self.writer.check()
        if strain >= STRAIN_LIMIT:
            raise self._overflow(epoch)

    def _save(self, phase: Phase, epoch: int, step: int) -> None:
        if self.step.world.leads:
            position = Position(epoch=epoch, step=step, hours=self.monitor.hours, rows=self.monitor.rows)
            self.writer.save(self.describe(phase), position, self.step.state())
        self.monitor.saved()

    def _overflow(self, epoch: Epoch) -> UserError:
        self.writer.wait()
        saved = self.step.world.from_leader(lambda: checkpoint_paths(self.folder.checkpoints_path))
        remedy = f"Run again with another --out and {self.step.scale.advice()}"
        if saved:
            remedy += f". To go on from the last good checkpoint, add:\n  --continue-from {shlex.quote(str(saved[-1]))}"
        else:
            remedy += ". There is no checkpoint yet."
        return UserError(
            f"Stopped in epoch {epoch.number}: gradients keep overflowing, and {int(self.step.scale.skipped)} steps "
            f"have been skipped. {remedy}"
        )
