"""The training loop. What a step computes is in objective.py and step/step.py."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from fastimagenet.data.loader.plans import Place
from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.errors import DivergedError, StoppedError, UserError, some_of
from fastimagenet.inference.validation import Score, validate
from fastimagenet.models.layers import batch_norms
from fastimagenet.recipe import Epoch
from fastimagenet.runs.metrics import best_row
from fastimagenet.runs.run_folder import RunFolder, record_divergence
from fastimagenet.training.callback_list import CallbackList
from fastimagenet.training.checkpoint import CheckpointWriter
from fastimagenet.training.checkpointer import Checkpointer
from fastimagenet.training.context import Parts
from fastimagenet.training.metrics import MetricsLog
from fastimagenet.training.optimizers.master_weights import STRAIN_LIMIT
from fastimagenet.training.step.step import Step
from fastimagenet.training.stopping import StopRequest

log = logging.getLogger(__name__)


def require_equal_weights(step: Step, epoch: Epoch) -> None:
    """Raise on all ranks if their weights or BatchNorm statistics differ in any bit.

    Each rank validates its share of the images with its own copy, so the accuracy would be that of no saved network.
    """
    if step.world.size == 1:
        return
    statistics = [each for norm in batch_norms(step.network) for each in norm.buffers(recurse=False)]
    blocks = [flat for block in step.weights.blocks for flat in (block.master, block.weights)]
    frozen = [each for each in step.network.parameters() if not each.requires_grad]
    own = torch.stack([_checksum(each) for each in (*blocks, *frozen, *statistics)]).tolist()
    checksums = step.world.from_each(lambda: own)
    if others := [rank for rank, each in enumerate(checksums) if each != checksums[0]]:
        raise UserError(
            f"Stopped in epoch {epoch.number}: the weights on rank{'s' * (len(others) > 1)} {some_of(others)} differ "
            "from those on rank 0. Code of your own must change weights in the same way on every rank, and the ranks "
            "need the same kind of device. Otherwise suspect a faulty GPU, or try --no-cuda-graphs. The same command "
            "resumes from the last checkpoint."
        )


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A sum of the bits as integers, which unlike one of floats is exact in any order."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return tensor.detach().view(integers).sum(dtype=torch.int64)


class Divergence:
    """Each check raises on all ranks or on none."""

    def __init__(self, step: Step, checkpoints: CheckpointWriter, folder: RunFolder | None) -> None:
        self._world = step.world
        self._scale = step.scale
        self._checkpoints = checkpoints
        self._folder = folder

    def check_steps(self, epoch: Epoch) -> None:
        if self._scale.strain >= STRAIN_LIMIT:
            raise self._overflow(epoch)

    def check_epoch(self, epoch: Epoch) -> None:
        """A short run could end before `check_steps` notices. A dynamic scale may still be finding its level."""
        scale = self._scale
        if scale.skipped - scale.skipped_before == epoch.steps and not (scale.dynamic and scale.value > 1):
            raise self._overflow(epoch)

    def check_score(self, epoch: Epoch, score: Score) -> None:
        if 2 * score.not_finite > score.images:
            raise self._error(epoch, f"{score.not_finite} of the scored images gave NaN or infinite outputs")

    def _overflow(self, epoch: Epoch) -> DivergedError:
        return self._error(epoch, f"gradients keep overflowing, and {int(self._scale.skipped)} steps were skipped")

    def _error(self, epoch: Epoch, sign: str) -> DivergedError:
        def record() -> str | None:
            if self._folder:
                record_divergence(self._folder.root, epoch.number, sign)
            self._checkpoints.publish()
            return self._checkpoints.newest()

        newest = self._world.from_each(record)[0]
        remedy = f"Run again with another --out and {self._scale.advice()}"
        if newest:
            remedy += f". To go on from the last good checkpoint, add:\n  --continue-from {shlex.quote(newest)}"
        else:
            remedy += ". There is no checkpoint yet."
        return DivergedError(f"Stopped in epoch {epoch.number}: {sign}. {remedy}")


class Trainer:
    """Runs the epochs that remain. Every rank takes the same path through this, since they all reduce together."""

    def __init__(self, parts: Parts, callbacks: CallbackList, stop_request: StopRequest) -> None:
        self.parts = parts
        self.callbacks = callbacks
        self.stop_request = stop_request
        self.run = parts.run
        self.step = parts.step
        self.world = parts.setup.world
        self.metrics = MetricsLog(parts.setup, self.run.history)
        self.checkpointer = Checkpointer(parts, self.metrics, callbacks)
        self.divergence = Divergence(self.step, parts.checkpoint_writer, parts.setup.folder)
        self.log_every, self.poll_every = parts.setup.log_and_poll_steps()

    def fit(self) -> None:
        with self._running():
            for epoch in self.parts.remaining:
                if self._stops_before(epoch):
                    break
                self.run.epoch = epoch.number
                self._train(epoch)
                if epoch.validates:
                    self._validate(epoch)
                self._end_epoch(epoch)
            self.checkpointer.save_final_weights()

    def _train(self, epoch: Epoch) -> None:
        if self.run.step == epoch.steps_before:
            self.callbacks.call("on_epoch_start")
        shards = self.parts.data.shards[epoch.phase]
        losses = []
        for number in range(self.run.step - epoch.steps_before, epoch.steps):
            take = partial(self.parts.timer.take, partial(self._take, Place("train", epoch.number, number)))
            losses.append(self.step(self.run.step, epoch.rate(number), shards, take, epoch=epoch.number))
            self.run.step = self.run.step + 1
            done = number + 1
            self.callbacks.call("on_step")

            interrupted, save = self._poll() if done % self.poll_every == 0 else (False, False)
            if interrupted or save or done % self.log_every == 0 or done == epoch.steps:
                self._log(epoch, done, losses)
                losses = []
            if interrupted:
                raise self._save_and_stop(epoch, done)
            if save:
                self.checkpointer.save(epoch, done)
        self.divergence.check_epoch(epoch)
        require_equal_weights(self.step, epoch)  # before validating and saving, so that the last checkpoint is good

    def _validate(self, epoch: Epoch) -> None:
        with self.step.as_published():  # the moving average, if the recipe has one
            score = validate(
                self.step.network,
                self.parts.data.validation[epoch.phase],
                lambda number: self._take(Place("val", epoch.number, number)),
                self.world,
                lambda: self.stop_request.asked,
                flip_average=self.run.recipe.flip_average,
            )
        if score is None:
            raise self._save_and_stop(epoch, epoch.steps)
        self.divergence.check_score(epoch, score)  # before saving, so that the last checkpoint is a good one
        self.metrics.add_validation(epoch, score)
        self.run.best = best_row([self.run.best, self.run.history[-1]])
        self._follow_folder()
        self.callbacks.call("on_validation", score)

    def _end_epoch(self, epoch: Epoch) -> None:
        record = self.metrics.of_epoch(epoch, self.step.scale.end_epoch())
        self.callbacks.call_with_metrics("on_epoch", record)
        interrupted, _ = self._poll()  # an epoch may have too few steps for a poll of its own
        self.checkpointer.save_after(epoch)
        self.metrics.end_epoch(record, self.run.stopping)
        if interrupted and epoch is not self.parts.remaining[-1]:
            raise self._stop(epoch, epoch.steps)

    def _take(self, place: Place) -> Batch:
        """Return the next batch. The prefetcher makes them in the order of `RunData.plans`."""
        self.parts.setup.watchdog.beat()
        batch = self.parts.prefetcher.take()
        if batch.place != place:
            raise RuntimeError(f"The loop asked for {place} and got {batch.place}. Change RunData.plans to match it.")
        return batch

    def _log(self, epoch: Epoch, done: int, losses: list[torch.Tensor]) -> None:
        values = self.step.read_metrics(losses)
        waited = max(lap.waiting for lap in self.parts.timer.lap_all_ranks())
        record = self.metrics.of_steps(epoch, done, len(losses), waited, values)
        self._follow_folder()
        self.callbacks.call_with_metrics("on_log", record)
        self.metrics.write(record)
        self.parts.checkpoint_writer.check()
        self.divergence.check_steps(epoch)

    def _follow_folder(self) -> None:
        """Tell callbacks where the run folder is, since the user may have renamed it."""
        if folder := self.parts.setup.folder:
            self.run.folder = folder.root

    def _poll(self) -> tuple[bool, bool]:
        """Return whether any rank got a signal, and whether any finds a checkpoint due. This also shares `run.stop`."""
        own = [self.stop_request.asked, self.checkpointer.is_due(), self.run.stopping]
        votes = self.world.sum_(torch.tensor(own, dtype=torch.int32, device=self.world.device))
        interrupted, save, self.run.stopping = map(bool, votes.tolist())
        return interrupted, save

    def _stops_before(self, epoch: Epoch) -> bool:
        """A run ends early only straight after a validation, so that its last accuracy is that of its weights."""
        validated = [row.epoch for row in self.run.history[-1:]] == [epoch.number - 1]
        return self.run.stopping and validated and self.run.step == epoch.steps_before

    def _save_and_stop(self, epoch: Epoch, done: int) -> StoppedError:
        self.checkpointer.save(epoch, done)
        return self._stop(epoch, done)

    def _stop(self, epoch: Epoch, done: int) -> StoppedError:
        # torchrun ends a machine's ranks when the first of them exits, so none may before all have saved.
        self.world.from_each(self.parts.checkpoint_writer.wait)
        log.info("Saved after step %d of epoch %d.", done, epoch.number)
        reason = self.world.first_error(self.stop_request.reason)
        return StoppedError(f"{reason} The same command resumes the run." if reason else "")

    @contextmanager
    def _running(self) -> Iterator[None]:
        parts = self.parts
        start = self.parts.setup.start
        # This takes an earlier start's divergence off S3 before the first step.
        self.world.from_each(parts.checkpoint_writer.publish)
        try:
            self.callbacks.start(start.checkpoint.tensors if start.checkpoint else {})
            parts.prefetcher.follow(parts.data.plans(parts.remaining, start.position.step))
            self.step.clear_metrics()
            self._poll()
            with self.stop_request, parts.timer, parts.setup.watchdog.armed():
                self.metrics.begin(parts.epochs, parts.seconds_to_start())
                yield
        except BaseException as error:
            with suppress(Exception):  # the first error is the one to show
                self.callbacks.call("on_error", error)
            raise
        self._follow_folder()
        self.callbacks.call("on_end")
