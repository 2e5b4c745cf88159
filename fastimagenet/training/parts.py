"""Building all that the loop needs, and trying it out before the first step."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from fastimagenet.errors import StoppedError
from fastimagenet.loading.kernel_cache import finish_compiling
from fastimagenet.loading.prefetch import Prefetcher
from fastimagenet.loading.renderers.choice import make_renderer
from fastimagenet.models.for_run import model_for_run
from fastimagenet.schedule import plan_epochs
from fastimagenet.training.callbacks import Run
from fastimagenet.training.checkpoints import CheckpointWriter
from fastimagenet.training.data import RunData, refuse_long_images
from fastimagenet.training.distillation import Distillation
from fastimagenet.training.environment import describe_start, dtype_of_last_start, this_process
from fastimagenet.training.fast_path.choice import PathChoice
from fastimagenet.training.fast_path.restart import TrialMark
from fastimagenet.training.loader_paths import announce_paths, stages_of
from fastimagenet.training.preflight import Preflight
from fastimagenet.training.provenance import remember_shared_layers
from fastimagenet.training.setup import RunSetup, build_step, objective_for
from fastimagenet.training.timing import PassTimer

log = logging.getLogger(__name__)


class Parts:
    """The network and its step, the batches, and the checkpoint writer. Closing it stops their threads."""

    def __init__(self, setup: RunSetup) -> None:
        self.setup = setup
        recipe, store, world, start = setup.recipe, setup.store, setup.world, setup.start
        self.epochs = plan_epochs(recipe, store.split("train").images)
        self.remaining = self.epochs[start.position.epoch :]
        resumed = start.checkpoint.description if start.checkpoint else None
        self.model = model = model_for_run(recipe, store.classes, start.info.seed, world, resumed)
        self.data = RunData(store, start.info.sources, recipe, start.info.seed, world, model.preprocessing)
        if not (resumed or recipe.resize_mode) and model.preprocessing.resize_mode == "crop":
            refuse_long_images(self.data.sources[0], recipe)
        objective = objective_for(recipe, store, model.preprocessing, world, resumed)
        self.teacher_size = objective.teacher_size if isinstance(objective, Distillation) else None
        earlier = dtype_of_last_start(start.info.starts)
        self.step = build_step(
            model.network,
            recipe,
            len(store.classes),
            world,
            setup.options,
            start.info.seed,
            objective,
            earlier,
            model.no_decay,
        )
        log.info(
            "Training %s for %d epochs on %d %s processes.", recipe.arch, recipe.epochs, world.size, world.device.type
        )
        if start.checkpoint:
            self.step.load_state(start.checkpoint.tensors)
            log.info("Resuming at epoch %d, step %d.", start.position.epoch, start.position.step)
        self.timer = PassTimer(self.step)
        self.preflight = Preflight(self.step, self.remaining, self.data, setup.options.rescale)
        self._held = ExitStack()

    def __enter__(self) -> Self:
        options = self.setup.options
        self._held.callback(self.step.release_graphs)
        self.renderer = make_renderer(options.loader, self.setup.world.device, options.workers, self.data.sources)
        self.prefetcher = self._held.enter_context(
            Prefetcher(self.renderer, self.model.preprocessing.normalisation(self.step.dtype))
        )
        self.checkpoint_writer = self._held.enter_context(CheckpointWriter(self.setup.run_writer))
        self._built_at = time.monotonic()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._held.close()
        if failure in (None, StoppedError):  # or the device may be unusable
            remember_shared_layers(self.step.network, self.setup.recipe, str(self.setup.out), self.setup.record)

    def prepare(self, show_status: Callable[[str], None]) -> None:
        """Try every shape, choose the paths of the step and the loader, and record this start in run.json."""
        setup, info = self.setup, self.setup.start.info
        mark = TrialMark(str(setup.out), setup.world)
        self._path = PathChoice(self.step, self.preflight, setup.options, mark, setup.watchdog, show_status)
        with self.step.buffers_kept():
            with self._path.preparing():
                self.preflight.run(show_status)
            self._path.make()
            self.checkpoint_writer.reserve(self.step.state())
            room = self.preflight.spare_bytes() if self.renderer.may_hold else None
        show_status("preparing the loader")
        setup.world.from_each(finish_compiling)
        stages = stages_of(self.remaining, self.data)
        if stages:
            self.prefetcher.prepare(stages, room, setup.world.first_objection)
        loaders = announce_paths(self.renderer, stages)
        # Only now, so that a recipe that cannot run leaves the folder free for a mended one.
        start = describe_start(setup.world, setup.options, self.step.dtype, self.renderer, self._path.describe())
        info.starts.append(start | {"epoch": setup.start.position.epoch, "loaders": loaders})
        if not setup.start.has_work:
            info.starts[-1] |= {"process": this_process(), "torch_seed": setup.torch_seed}
        if setup.folder:
            setup.folder.write_info(info)
        self.run = self._describe_run()

    def seconds_to_start(self) -> dict[str, float]:
        """Return the time so far, under the names that metrics.jsonl has for its parts."""
        compiling = self._path.compiling.seconds
        trying = time.monotonic() - self._built_at - compiling
        return {"setup": self._built_at - self.setup.started, "compile": compiling, "rehearsal": trying}

    def _describe_run(self) -> Run:
        setup, position, world = self.setup, self.setup.start.position, self.setup.world
        return Run(
            id=world.from_rank(0, setup.start.info.run_id()),
            out=str(setup.out),
            folder=setup.folder.root if setup.folder else None,
            recipe=setup.recipe,
            seed=setup.start.info.seed,
            classes=setup.store.classes,
            network=self.step.network,
            device=world.device,
            rank=world.rank,
            world_size=world.size,
            epoch=min(position.epoch, len(self.epochs) - 1),
            step=sum(epoch.steps for epoch in self.epochs[: position.epoch]) + position.step,
            total_steps=sum(epoch.steps for epoch in self.epochs),
            history=list(position.rows),
            best=setup.start.info.best_of(position.rows),
            stopping=position.stopping,
        )
