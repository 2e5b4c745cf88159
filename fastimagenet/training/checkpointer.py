"""When a run saves, and what goes into its checkpoints and weights."""

import time

from fastimagenet.models.from_transformers import with_prefix
from fastimagenet.models.weight_files import Description, Position
from fastimagenet.recipe import Epoch, Phase
from fastimagenet.training.callback_list import CallbackList
from fastimagenet.training.context import Parts
from fastimagenet.training.metrics import MetricsLog


class Checkpointer:
    def __init__(self, parts: Parts, metrics: MetricsLog, callbacks: CallbackList) -> None:
        self._parts = parts
        self._metrics = metrics
        self._callbacks = callbacks
        self._last_saved = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._last_saved >= 60 * self._parts.setup.options.checkpoint_minutes

    def save(self, epoch: Epoch, steps_done: int) -> None:
        """Save in the middle of `epoch`."""
        self._save(epoch.phase, epoch.number, steps_done, is_best=False)

    def save_after(self, epoch: Epoch) -> None:
        """Save at the end of `epoch`. If no validation has been better, its weights become best.safetensors."""
        best = self._parts.run.best
        is_best = best is not None and best.epoch == epoch.number
        self._save(epoch.phase, epoch.number + 1, 0, is_best)

    def save_final_weights(self) -> None:
        parts = self._parts
        description = self._describe(parts.epochs[parts.run.history[-1].epoch].phase)
        # All ranks wait, so that any of them can read the weights as soon as `train` returns.
        parts.setup.world.from_each(
            lambda: parts.checkpoint_writer.save_final(description, parts.step.published_state())
        )

    def _save(self, phase: Phase, epochs_done: int, steps_done: int, is_best: bool) -> None:
        run = self._parts.run
        step = self._parts.step
        position = Position(
            epoch=epochs_done,
            step=steps_done,
            hours=self._metrics.hours,
            rows=run.history,
            stopping=run.stopping,
        )
        best = step.published_names() if is_best else None
        self._parts.checkpoint_writer.save(self._describe(phase), position, step.state(), self._callbacks.state(), best)
        self._last_saved = time.monotonic()
        self._metrics.add_save()

    def _describe(self, phase: Phase) -> Description:
        setup = self._parts.setup
        model = self._parts.model
        return Description(
            arch=with_prefix(setup.recipe.arch),
            classes=setup.store.classes,
            subset=bool(setup.recipe.classes),
            built_for=setup.recipe.phases[-1].val_size,
            val_source=setup.start.info.sources["val"][str(phase.val_source)].size,
            variant=model.variant,
            frozen=[name for name, each in model.network.named_parameters() if not each.requires_grad],
            no_decay=model.no_decay,
            teacher_size=self._parts.teacher_size,
            appearance=setup.store.manifest.reading.appearance,
            had_transparency=setup.store.split("train").has_transparency,
            **setup.record,
            **model.preprocessing.model_dump(exclude={"size", "appearance"}),
            **setup.recipe.model_dump(include={"arch_options", "blurpool", "flip_average", "holdout"}),
            **phase.model_dump(include={"val_size", "rect_val"}),
        )
