"""All that a run needs, built once. The trainer works with it, and the doctor times its parts."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fastimagenet.data.loader.kernel_cache import finish_compiling
from fastimagenet.data.loader.prefetch import Batch, Prefetcher, make_renderer
from fastimagenet.data.loader.renderer import Renderer
from fastimagenet.data.store.reader import Store
from fastimagenet.distributed.gpus import claim_device
from fastimagenet.distributed.ranks import local_rank
from fastimagenet.distributed.world import World, join_world
from fastimagenet.errors import StoppedError, some_of
from fastimagenet.models.for_run import Model, model_for_run
from fastimagenet.models.from_transformers import with_prefix
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.models.weight_files import Description
from fastimagenet.options import Options
from fastimagenet.recipe import IMAGENET_TRAIN_IMAGES, Epoch, Phase, Recipe, plan_epochs, plan_warnings
from fastimagenet.runs.continuing import Parent, find_parent, recipe_from
from fastimagenet.runs.locate import absolute, find_run_info, keeping_downloads
from fastimagenet.training.callbacks import Run
from fastimagenet.training.checkpoint import Checkpointer
from fastimagenet.training.code_record import recording_code
from fastimagenet.training.continuing import take_over
from fastimagenet.training.cpu_tuning import dtype_on_cpu, keeping_freed_memory
from fastimagenet.training.data import (
    ChosenSizes,
    RunData,
    announce_loaders,
    choose_sizes,
    refuse_long_images,
    require_one_pass_for_sync_bn,
    shards_per_process,
    store_for,
    warn_unless_divided,
)
from fastimagenet.training.fast_path import PathChoice, TrialMark
from fastimagenet.training.objective import Distillation, Objective, class_frequencies, objective_for
from fastimagenet.training.optimizers.master_weights import dtype_for
from fastimagenet.training.preflight import Preflight
from fastimagenet.training.provenance import (
    describe_beginning,
    describe_start,
    describe_work,
    dtype_of_last_start,
    info_for,
    record_inputs,
    remember_shared_layers,
)
from fastimagenet.training.step import graphs
from fastimagenet.training.step.step import Step
from fastimagenet.training.stopping import StopRequest, Watchdog, watching_for_notice
from fastimagenet.training.timing import PassTimer

CPU_LOG_STEPS = 10
# Rarely enough that waiting for the device costs nothing, and often enough to stop within seconds.
GPU_LOG_PASSES = 50

log = logging.getLogger(__name__)


@dataclass(eq=False)
class RunContext:
    """Each part is built when it is first used, by all ranks together. The doctor's may lack a store or a network."""

    recipe: Recipe
    options: Options
    world: World
    held: ExitStack  # which releases the parts
    store: Store | None
    has_network: bool = True
    seed: int = 0
    resumed: Description | None = None  # of the checkpoint that the run goes on from
    earlier_dtype: torch.dtype | None = None

    @cached_property
    def classes(self) -> list[str]:
        return self.store.classes if self.store else [str(number) for number in range(1000)]

    @cached_property
    def multi_label(self) -> bool:
        return bool(self.store and self.store.multi_label)

    @cached_property
    def epochs(self) -> list[Epoch]:
        return plan_epochs(self.recipe, self.store.split("train").images if self.store else IMAGENET_TRAIN_IMAGES)

    @cached_property
    def sizes(self) -> ChosenSizes:
        assert self.store
        return choose_sizes(self.store, self.recipe, splits=("train", "val") if self.has_network else ("train",))

    @cached_property
    def model(self) -> Model:
        frequencies = class_frequencies(self.store) if self.store else None
        return model_for_run(self.recipe, self.classes, self.seed, self.world, self.resumed, frequencies)

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return self.model.preprocessing if self.has_network else Preprocessing()

    @cached_property
    def data(self) -> RunData:
        assert self.store
        return RunData(self.store, self.sizes, self.recipe, self.seed, self.world, self.preprocessing)

    @cached_property
    def objective(self) -> Objective | None:
        if not self.store:
            return None
        return objective_for(self.recipe, self.store, self.preprocessing, self.world, self.resumed)

    @cached_property
    def step(self) -> Step:
        network = self.model.network
        recipe = self.recipe
        world = self.world
        dtype = dtype_for(recipe.precision, world.device)
        objective = self.objective  # a teacher that is refused does not wait for the timing below
        if world.device.type == "cpu" and dtype != torch.float32 and not self.options.half_on_cpu:
            dtype = dtype_on_cpu(network, recipe, world, self.earlier_dtype)
        classes = len(self.classes)
        step = Step(
            network,
            recipe,
            world,
            dtype,
            self.seed,
            classes=classes,
            multi_label=self.multi_label,
            objective=objective,
            no_decay=self.model.no_decay,
            preprocessing=self.preprocessing,
        )
        return self.held.enter_context(step)

    @cached_property
    def renderer(self) -> Renderer:
        return make_renderer(self.options.loader, self.world.device, self.options.workers, self.data.sources)

    @cached_property
    def prefetcher(self) -> Prefetcher:
        normalisation = self.preprocessing.normalisation(self.step.dtype if self.has_network else torch.float32)
        return self.held.enter_context(Prefetcher(self.renderer, normalisation))


class OpenRun(RunContext):
    """The context of a run that holds its folder, and goes on from what is there if that is the run asked for."""

    store: Store

    def __init__(
        self,
        data: str,
        recipe: Recipe,
        options: Options,
        out: str,
        seed: int | None,
        schedule_arguments: Sequence[str],
        held: ExitStack,
    ) -> None:
        """Until `held` closes, the ranks are joined and no other job can write `out`.

        `schedule_arguments` name the recipe as it was typed, for advice.
        """
        self.out = out
        self.started = options.started or time.monotonic()
        self._start_seconds: dict[str, float] = {}
        # It waits longer than the collectives, whose own error says more.
        self.watchdog = held.enter_context(Watchdog(1.5 * options.timeout, options.exit_when_stuck))
        options = settle_device(options)  # before the minutes that staging may take
        store = store_for(data, recipe, out)
        world = held.enter_context(join_world(options.device, options.timeout))
        held.enter_context(keeping_freed_memory(world.device))
        self._downloads = held.enter_context(ExitStack())
        self._downloads.enter_context(keeping_downloads())
        parent = _parent_of(out, options, world)
        recipe = fit_to_world(recipe_from(parent, recipe, options), world, options.rescale, store.multi_label)

        self.checkpointer = held.enter_context(Checkpointer(out, world, options.checkpoint_minutes))
        self.saved = saved = self.checkpointer.restore(
            lambda folder: info_for(folder, recipe, store, seed, parent.address if parent else None, schedule_arguments)
        )
        self._beginning = describe_beginning(saved, world)
        self.checkpointer.kept_epochs = self._kept = _epochs_to_keep(options, recipe, saved.info.starts)
        recording = recording_code(recipe, len(store.classes), absolute(out), saved.has_work, world)
        code, weights_in_code = held.enter_context(recording)
        unseen, self._record = record_inputs(saved, recipe, store, code, weights_in_code, world)
        super().__init__(recipe, options, world, held, unseen, seed=saved.info.seed)
        self.sizes = saved.info.sources
        self.resumed = saved.checkpoint.description if saved.checkpoint else None
        self.earlier_dtype = dtype_of_last_start(saved.info.starts)
        self.remaining = self.epochs[saved.position.epoch :]

        self.stop_request = StopRequest()
        if options.watch_spot and local_rank() == 0:
            held.enter_context(watching_for_notice(self.stop_request.ask))

    @cached_property
    def timer(self) -> PassTimer:
        return PassTimer(self.step)

    @cached_property
    def preflight(self) -> Preflight:
        return Preflight(self.step, self.remaining, self.data, self.options.rescale)

    @cached_property
    def run(self) -> Run:
        """What callbacks see. It has an id only after `prepare`."""
        position = self.saved.position
        folder = self.checkpointer.folder
        return Run(
            id=self.world.from_rank(0, self.saved.info.run_id()),
            out=self.out,
            folder=folder.root if folder else None,
            recipe=self.recipe,
            seed=self.seed,
            classes=self.classes,
            network=self.step.network,
            device=self.world.device,
            rank=self.world.rank,
            world_size=self.world.size,
            epoch=min(position.epoch, len(self.epochs) - 1),
            step=sum(epoch.steps for epoch in self.epochs[: position.epoch]) + position.step,
            total_steps=sum(epoch.steps for epoch in self.epochs),
            history=list(position.rows),
            best=self.saved.info.best_of(position.rows),
            stopping=position.stopping,
        )

    def prepare(self, show_status: Callable[[str], None]) -> None:
        """Get ready for the first step: build the parts, try them, and record this start in run.json."""
        self._build()
        self._start_seconds["setup"] = time.monotonic() - self.started
        world = self.world
        path = PathChoice(
            self.step, self.preflight, self.options, TrialMark(self.out, world), self.watchdog, show_status
        )
        with self.step.trial():
            with path.preparing():
                self.preflight.run(show_status)
            path.make()
            self.checkpointer.reserve(self.step.state())
            room = self.preflight.spare_bytes() if self.renderer.may_hold else None
        self._start_seconds["compile"] = path.compile_seconds
        show_status("preparing the loader")
        world.from_each(finish_compiling)
        if groups := self.data.phase_groups(self.remaining):
            self.prefetcher.prepare(groups, room, world.first_error)
        start = describe_start(world, self.options, self.step.dtype, self.renderer, path.describe())
        start |= {"epoch": self.saved.position.epoch, "loaders": announce_loaders(self.renderer, groups)}
        if self._kept:
            start["keep_epochs"] = self._kept
        self.saved.info.starts.append(start | describe_work(self.step, self.epochs) | self._beginning)
        # Only now, so that a recipe that cannot run leaves the folder free for a mended one.
        self.checkpointer.save_info(self.saved.info)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Within this the batches flow, a signal only asks to stop, and a process that is stuck may be ended."""
        self.data.follow(self.prefetcher, self.remaining, self.saved.position.step)
        with self.stop_request, self.timer, self.watchdog.armed():
            yield

    def take(self) -> Batch:
        self.watchdog.beat()
        return self.prefetcher.take()

    def take_timed(self) -> Batch:
        return self.timer.take(self.take)

    def log_and_poll_steps(self) -> tuple[int, int]:
        """Return the steps between metrics, and between asking all ranks whether to save or stop."""
        if self.world.device.type == "cpu":
            return self.options.log_every or CPU_LOG_STEPS, 1
        steps = max(GPU_LOG_PASSES // shards_per_process(self.recipe.ranks, self.world.size), 1)
        return self.options.log_every or steps, min(self.options.log_every or steps, steps)

    def seconds_to_start(self) -> dict[str, float]:
        """Return the time so far, under the names that metrics.jsonl has for its parts."""
        rest = time.monotonic() - self.started - sum(self._start_seconds.values())
        return self._start_seconds | {"rehearsal": rest}

    def describe_weights(self, phase: Phase) -> Description:
        return Description(
            arch=with_prefix(self.recipe.arch),
            classes=self.classes,
            multi_label=self.multi_label,
            subset=bool(self.recipe.classes),
            built_for=self.recipe.phases[-1].val_size,
            val_source=self.sizes["val"][str(phase.val_source)].size,
            variant=self.model.variant,
            frozen=[name for name, each in self.model.network.named_parameters() if not each.requires_grad],
            no_decay=self.model.no_decay,
            teacher_size=self.objective.teacher_size if isinstance(self.objective, Distillation) else None,
            appearance=self.store.manifest.reading.appearance,
            had_transparency=self.store.split("train").has_transparency,
            **self._record,
            **self.preprocessing.model_dump(exclude={"size", "appearance"}),
            **self.recipe.model_dump(include={"arch_options", "blurpool", "flip_average", "holdout"}),
            **phase.model_dump(include={"val_size", "rect_val"}),
        )

    def _build(self) -> None:
        recipe = self.recipe
        for warning in plan_warnings(self.epochs):
            log.warning("%s", warning)
        images = self.data.sources[0]
        if not (self.resumed or recipe.resize_mode) and self.preprocessing.resize_mode == "crop":
            refuse_long_images(images, recipe)
        step = self.step
        self._downloads.close()
        world = self.world
        processes = f"{world.size} {world.device.type} process{'es' * (world.size > 1)}"
        log.info("Training %s for %d epochs on %s.", recipe.arch, recipe.epochs, processes)
        if ahead := [epochs for epochs in self._kept if epochs > self.saved.position.epoch]:
            log.info("Keeping the checkpoints after %s epochs in %s/kept.", some_of(ahead), self.out)
        if self.saved.checkpoint and not self.saved.has_work:
            take_over(self.saved, step, self.epochs, self.store.split("train").images)
        elif checkpoint := self.saved.checkpoint:
            step.load_state(checkpoint.tensors)
            log.info("Resuming at epoch %d, step %d.", checkpoint.position.epoch, checkpoint.position.step)
        _ = self.prefetcher  # a loader that cannot run here fails before the minutes that compiling may take
        self.held.push(self._remember_training)

    def _remember_training(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure in (None, StoppedError):  # or the device may be unusable
            remember_shared_layers(self.step.network, self.recipe, self.out, self._record)


def _epochs_to_keep(options: Options, recipe: Recipe, starts: Sequence[dict[str, Any]]) -> list[int]:
    """A start that does not say keeps those that the one before it would have."""
    if options.keep_epochs is None and options.keep_every is None:
        return starts[-1].get("keep_epochs", []) if starts else []
    listed = set(options.listed_epochs)
    if late := sorted(epochs for epochs in listed if epochs > recipe.epochs):
        log.warning("--keep-epochs has %s, and the run ends at %d.", some_of(late), recipe.epochs)
    every = options.keep_every
    return [epochs for epochs in range(1, recipe.epochs + 1) if epochs in listed or (every and epochs % every == 0)]


def _parent_of(out: str, options: Options, world: World) -> Parent | None:
    """Only the first machine needs the checkpoint, and any one of them may have the run's record."""
    if not (options.continue_from or options.cool_down):
        return None
    begun = world.from_each(lambda: find_run_info(out) if local_rank() == 0 else None)
    parent = world.from_each(lambda: find_parent(options, begun) if world.is_main else None)[0]
    if parent and any(each and each.continued_from != parent.address for each in begun):
        return Parent(parent.address, None)  # so that the folder is refused first, and not the recipe
    return parent


def settle_device(options: Options) -> Options:
    """Check that this rank's device works, and fill in the options whose defaults depend on it."""
    return options.settled(graphs.GraphPool.works_on(claim_device(options.device)))


def fit_to_world(recipe: Recipe, world: World, rescale: bool, multi_label: bool = False) -> Recipe:
    # The bce_* keys have their effect on a multi-label store whatever `loss` is.
    as_trained = recipe.model_copy(update={"loss": "bce"}) if multi_label else recipe
    for warning in recipe.warnings():
        if warning in as_trained.warnings():
            log.warning("%s", warning)
    if rescale and world.size != recipe.ranks:
        log.info("Rescaling from %d ranks to %d: every rate x %g.", recipe.ranks, world.size, world.size / recipe.ranks)
        return recipe.rescaled(world.size)
    require_one_pass_for_sync_bn(recipe, world.size)
    warn_unless_divided(recipe.ranks, world.size)
    if recipe.ranks > world.size and not recipe.ranks % world.size:
        log.info(
            "The recipe is for %d processes (its key ranks), so each process here adds up %d batches a step.",
            recipe.ranks,
            recipe.ranks // world.size,
        )
    return recipe
