"""One update from one global batch: forward, backward, all-reduce, optimizer and average."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Self

import torch
from torch import nn

from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.data.loader.sampling import derive_key
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError, some_of
from fastimagenet.models.fine_tuning import exempt_from_decay, rate_factors
from fastimagenet.models.layers import cast_network
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.recipe import Recipe
from fastimagenet.training.data import Shard, shards_per_process
from fastimagenet.training.kernels.resnet import triton_runs_on
from fastimagenet.training.mixing import as_shares
from fastimagenet.training.objective import BatchAugmentation, Objective, RecipeLoss, TrainingBatch, split_terms
from fastimagenet.training.optimizers import OPTIMIZERS
from fastimagenet.training.optimizers.base import Scalars, seed_generators
from fastimagenet.training.optimizers.external import External
from fastimagenet.training.optimizers.master_weights import LossScale, MasterWeights
from fastimagenet.training.optimizers.schedule_free import ScheduleFreeAdamW
from fastimagenet.training.step import graphs
from fastimagenet.training.step.all_reduce import AllReduce
from fastimagenet.training.step.averaged_point import AveragedPoint
from fastimagenet.training.step.averages import MovingAverage, RunningStatistics
from fastimagenet.training.step.paths import NetworkOnPath, PassKind, StepPath
from fastimagenet.training.step.sync_bn import SharedNorms


class Step:
    """Owns all that training changes. Nothing in a step waits for the device, and every rank ends it the same.

    A step is one `_pass` for each of this process's shards, and the last of them goes on to `_update`. `use` chooses
    how that same code is run.
    """

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        world: World,
        dtype: torch.dtype,
        seed: int,
        *,
        classes: int = 1000,
        multi_label: bool = False,
        objective: Objective | None = None,
        no_decay: Collection[str] = (),
        preprocessing: Preprocessing | None = None,
    ) -> None:
        self.recipe = recipe
        self.world = world
        self.dtype = dtype
        self.classes = classes
        self.multi_label = multi_label
        no_decay = exempt_from_decay(network, recipe.no_decay, no_decay)
        self.weights = MasterWeights(network, world.device, dtype, rate_factors(network, recipe, classes), no_decay)
        self.network = self.weights.network
        self.scalars = Scalars(recipe, world.device)
        self.optimizer = OPTIMIZERS.get(recipe.optimizer, External)(self.weights, recipe, self.scalars, world, seed)
        self.scale = LossScale(recipe.loss_scale, dtype, world.device)
        self.objective = _on_device(objective or RecipeLoss(recipe), world.device, dtype)
        self.augmentation = BatchAugmentation(recipe, classes, preprocessing)
        self.graph_pool: graphs.GraphPool | None = None
        self._graphs: dict[PassKind, Callable[[TrainingBatch], None]] = {}
        self._seed = seed
        self._runs_user_code = bool(recipe.user_code())
        self._passes = shards_per_process(recipe.ranks, world.size)
        self._shared_norms = SharedNorms(self.network) if recipe.sync_bn and world.grouped else None
        self._on_path = NetworkOnPath(self.network)
        passes = self.scalars.passes if self._passes > 1 else None
        self._all_reduce = AllReduce(_ForwardPass(self._on_path, self.objective), self.weights, world, passes)
        self._statistics = RunningStatistics(self.network, world)
        self._average = MovingAverage(self.weights, self._statistics) if recipe.ema else None
        if isinstance(self.optimizer, ScheduleFreeAdamW):
            self._average = AveragedPoint(self.weights, self._statistics, self.optimizer, world)
        self._loss_sum = torch.zeros((), device=world.device)
        self._gradient_norm = torch.zeros_like(self._loss_sum)
        self._term_sums: dict[str, torch.Tensor] = {}

    def __call__(
        self,
        number: int,
        rate: float,
        shards: Sequence[Shard],
        take: Callable[[], Batch],
        *,
        dry_run: bool = False,
        epoch: int = 0,
        average_weight: float | None = None,
    ) -> torch.Tensor:
        """Step `number` of the run, on one batch from `take` for each shard. Returns this process's mean loss.

        A dry run does all the work, and then skips the update.
        """
        self._loss_sum.zero_()
        self._statistics.clear_sum()
        if self._passes > 1:
            self.weights.zero_gradients()
        for shard in shards:
            self.scalars.set(number, rate, shard.weight, len(shards), dry_run, epoch, average_weight)
            # Random numbers depend only on the pass's place in the run, and not on which process makes it.
            key = derive_key("dropout", self._seed, number, shard.number)
            seed_generators(key, self.world.device, self._runs_user_code)
            batch = self._augmented(take())
            kind = PassKind(len(batch.images), batch.images.shape[-1], last=shard is shards[-1])
            if replay := self._graphs.get(kind):
                replay(batch)
            else:
                self._pass(batch, kind.last)
        return self._loss_sum / len(shards)

    def _pass(self, batch: TrainingBatch, last: bool) -> None:
        """The work that a graph records. Whatever differs between two passes of one kind has to be in a tensor."""
        # The all-reduce runs beside the last backward pass, and has arrived when this block ends.
        with self._all_reduce.gradients(last), self._statistics.collecting(), self._sharing_statistics(last):
            loss, terms = self._all_reduce.module(batch)  # objective(network, batch)
            loss = loss * self.scalars.shard_weight
            with _buffers_kept(self.network) if self.recipe.grad_checkpointing else nullcontext():
                (loss * self.scale.value).backward()
            if self.graph_pool:
                self.graph_pool.mark()
        self._loss_sum += loss.detach()
        for name, term in terms.items():
            if name not in self._term_sums:
                self._term_sums[name] = torch.zeros_like(self._loss_sum)
            self._term_sums[name] += term.detach() * self.scalars.shard_weight
        if last:
            self._update()

    def _update(self) -> None:
        """Step the optimizer and the averages. After an overflow, the same kernels run and change nothing."""
        scalars = self.scalars
        norm = self.weights.gradient_norm()
        # Both terms are the same on every rank, so all ranks skip together.
        overflowed = ~(norm + self._statistics.average(scalars.passes)).isfinite()
        dry_run = scalars.dry_run.bool()
        skip = overflowed | dry_run
        divisor = self.scale.value if self.world.grouped else self.scale.value * scalars.passes
        torch.div(norm, divisor, out=self._gradient_norm)
        self.optimizer.update(divisor, skip, norm)
        self._statistics.end_step(skip)
        if self._average:
            self._average.update(scalars.average_weight * ~skip)
        self.scale.update(overflowed, unless=dry_run)

    def _sharing_statistics(self, with_other_ranks: bool) -> AbstractContextManager[None]:
        """With sync_bn a step has one pass, so any pass but a last is a rank's own trial."""
        world = self.world if with_other_ranks else World(self.world.device)
        return self._shared_norms.among(world) if self._shared_norms else nullcontext()

    def _augmented(self, batch: Batch) -> TrainingBatch:
        images, targets = self.augmentation(batch)
        return TrainingBatch(images, targets, batch.labels, batch.indices, self.scalars.epoch, self.scalars.step)

    def read_metrics(self, losses: Sequence[torch.Tensor]) -> dict[str, float]:
        """Return the figures of the steps that gave `losses`, which are all since the last call. The host waits.

        The loss and the objective's terms are means over those steps and all ranks. The gradient's norm is the last's.
        """
        passes = len(losses) * self._passes
        own = torch.stack([torch.stack(list(losses)).mean(), *(each / passes for each in self._term_sums.values())])
        latest = {
            "gradient_norm": self._gradient_norm,
            "loss_scale": self.scale.value,
            "skipped_so_far": self.scale.skipped,
        }
        values = torch.cat([self.world.sum_(own) / self.world.size, torch.stack(list(latest.values()))]).tolist()
        self._clear_terms()
        return dict(zip(["loss", *self._term_sums, *latest], [*values[:-1], int(values[-1])], strict=True))

    def _clear_terms(self) -> None:
        for total in self._term_sums.values():
            total.zero_()

    # The path.

    @property
    def path(self) -> StepPath:
        return self._on_path.step_path

    def use(self, path: StepPath) -> None:
        """Run on `path` from now on. All ranks call this together, unless it has nothing captured.

        End on one without graphs, since NCCL cannot shut down while a graph holds its collectives.
        """
        if self.graph_pool:
            if graphs.has_failed_for_good(self.world.device):
                return  # destroying a graph would then abort the process, and the error would be lost
            self.graph_pool.close()
        self.graph_pool = None
        self._graphs = {}
        self._on_path.step_path = path
        self.optimizer.fused = path.kernels == "folded" and triton_runs_on(self.world.device)
        self._all_reduce.set_capturable(bool(path.captured))
        if path.captured:
            self._capture(path.captured)

    def __enter__(self) -> Self:
        """Within this the step may run. It then lets go of all that has to end before the process group does."""
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.use(StepPath())
        if not failure:  # after one, the group is left as it is, and the device may be unusable
            self._all_reduce.drop_ddp()

    def _capture(self, kinds: Sequence[PassKind]) -> None:
        # Smaller passes then fit into the memory that the largest has taken.
        kinds = sorted(kinds, key=lambda kind: (kind.images * kind.size**2, kind.last), reverse=True)
        batches = {kind: self._dry_run_batch(kind.images, kind.size) for kind in kinds}
        for kind, batch in batches.items():  # what the libraries set up at first use must not be recorded
            self._pass(batch, kind.last)
        self.graph_pool = pool = graphs.GraphPool(self.world.device)
        for kind, batch in batches.items():
            self._graphs[kind] = partial(_replay_on, pool.record(partial(self._pass, batch, kind.last)), batch)
            pool.keep_alive(graphs.PythonValues(self.network, self.objective))

    # Dry runs.

    def noise(self, count: int, shape: tuple[int, int], generator: torch.Generator | None = None) -> Batch:
        """A batch of random images and labels."""
        device = self.world.device
        images = torch.randn(count, *shape, 3, device=device, dtype=self.dtype, generator=generator)
        labels = torch.randint(self.classes, (count,), device=device, generator=generator)
        indices = torch.zeros_like(labels)
        return Batch(
            images.permute(0, 3, 1, 2), as_shares(labels, self.classes) if self.multi_label else labels, indices
        )

    def pass_on_noise(self, images: int, size: int) -> Callable[[], None]:
        """Return a forward and backward pass that involves no other rank, so that its failure leaves none waiting."""
        return partial(self._pass, self._dry_run_batch(images, size), last=False)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Passes within this leave no trace in the metrics, nor in buffers that a layer of the user's updates."""
        before = {name: buffer.clone() for name, buffer in self.network.named_buffers()}
        yield
        for name, buffer in self.network.named_buffers():
            if name in before and before[name].shape == buffer.shape:
                buffer.detach().copy_(before[name])
        self._clear_terms()

    def _dry_run_batch(self, images: int, size: int) -> TrainingBatch:
        """Noise in tensors of its own. Until the next step, passes change nothing."""
        self.scalars.set(0, 0.0, dry_run=True)
        batch = self._augmented(self.noise(images, (size, size)))
        return batch._replace(
            **{name: getattr(batch, name).clone() for name in ("images", "targets", "labels", "indices")}
        )

    # Saving and resuming.

    def state(self) -> dict[str, torch.Tensor]:
        """Live tensors: all that a checkpoint has to hold."""
        parts = {"model": self.weights.state(), "optimizer": self.optimizer.state(), "scale": self.scale.state()}
        if self._average:
            parts["ema"] = self._average.state()
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def load_state(self, saved: dict[str, torch.Tensor]) -> None:
        """What `saved` lacks starts afresh: it may be from another device or, if borrowed, another recipe."""
        state = self.state()
        shapes = [{(n, t.shape) for n, t in each.items() if n.startswith("model.")} for each in (state, saved)]
        if misfits := sorted({name.removeprefix("model.") for name, _ in shapes[0] ^ shapes[1]}):
            raise UserError(
                f"The checkpoint does not fit the network: they differ in {some_of(misfits, 3)}. Resume with the "
                "network that the run began with, or choose another --out."
            )
        for name, tensor in state.items():
            part, _, key = name.partition(".")
            if part == "model" or (name in saved and part != "optimizer"):
                tensor.copy_(saved[name])
            elif part == "ema":
                tensor.copy_(saved[f"model.{key}"])
        prefix = "optimizer."
        self.optimizer.load_state({name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)})
        self.weights.refresh_network()
        self.weights.refresh_frozen()

    def settle(self, epoch: int, shards: Sequence[Shard], batches: Iterable[Batch]) -> None:
        """Bring a schedule-free run's published weights up to date. The `batches` go round the `shards`."""

        def images() -> Iterator[torch.Tensor]:
            for count, (batch, shard) in enumerate(zip(batches, itertools.cycle(shards))):
                key = derive_key("statistics", self._seed, epoch, count // len(shards), shard.number)
                seed_generators(key, self.world.device, self._runs_user_code)
                yield self._augmented(batch).images

        if isinstance(self._average, AveragedPoint):
            with self.trial(), self._sharing_statistics(with_other_ranks=True):
                self._average.settle(images())

    def as_published(self) -> AbstractContextManager[None]:
        """Within this, the network has the weights that are validated and saved at the end: the average, if any."""
        return self._average.in_network() if self._average else nullcontext()

    def published_names(self) -> dict[str, str]:
        """Map each name in the network's state dict to the name in `state` of the tensor that is published under it."""
        live = self.network.state_dict(keep_vars=True)
        # By tensor and not by name, since a shared weight has several names.
        average_of = {live[name]: f"ema.{name}" for name in (self._average.state() if self._average else ())}
        return {name: average_of.get(tensor, f"model.{name}") for name, tensor in live.items()}

    def published_state(self) -> dict[str, torch.Tensor]:
        state = self.state()
        return {name: state[saved_as] for name, saved_as in self.published_names().items()}


class _ForwardPass(nn.Module):
    """What DDP wraps. With the objective inside, gradients are averaged however it calls the network's layers."""

    def __init__(self, on_path: NetworkOnPath, objective: Objective) -> None:
        super().__init__()
        self.on_path = on_path
        self._objective = partial(objective)  # which keeps a teacher's weights out of DDP's sight

    def forward(self, batch: TrainingBatch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        path = self.on_path.step_path
        network = self.on_path if path.kernels != "torch" or path.compiled else self.on_path.network
        return split_terms(self._objective(network, batch))


@contextmanager
def _buffers_kept(network: nn.Module) -> Iterator[None]:
    """A layer that the backward pass runs again would update its running statistics a second time."""
    buffers = [each.detach() for each in network.buffers() if each.is_floating_point()]
    kept = list(torch._foreach_mul(buffers, 1)) if buffers else []  # clones, in few launches
    yield
    if buffers:
        torch._foreach_copy_(buffers, kept)


def _replay_on(replay: Callable[[], None], inputs: TrainingBatch, batch: TrainingBatch) -> None:
    """A graph reads the `inputs` that it was recorded with."""
    inputs.images.copy_(batch.images)
    inputs.targets.copy_(batch.targets)
    torch._foreach_copy_([inputs.labels, inputs.indices], [batch.labels, batch.indices])
    replay()


def _on_device(objective: Objective, device: torch.device, dtype: torch.dtype) -> Objective:
    """An objective that is a module, such as one with a teacher, runs in the network's precision and in eval mode."""
    if not isinstance(objective, nn.Module):
        return objective
    if trainable := [name for name, each in objective.named_parameters() if each.requires_grad]:
        raise UserError(
            f"The objective has parameters, {some_of(trainable, 2)}, and only the network's are trained. Move them "
            "into the network, or freeze them with requires_grad_(False)."
        )
    return cast_network(objective, device, dtype).eval()
