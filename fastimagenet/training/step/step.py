"""One update from one global batch."""

import inspect
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.data.loader.sampling import derive_key
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError, first_line, some_of
from fastimagenet.models.fine_tuning import rate_factors
from fastimagenet.models.layers import cast_network
from fastimagenet.options import Kernels
from fastimagenet.recipe import Recipe
from fastimagenet.training.data import Shard, shards_per_process
from fastimagenet.training.kernels.launching import SecondDerivativeError
from fastimagenet.training.kernels.resnet import triton_runs_on
from fastimagenet.training.objective import BatchAugmentation, Objective, RecipeLoss, TrainingBatch, split_terms
from fastimagenet.training.optimizers import build_optimizer
from fastimagenet.training.optimizers.base import Scalars
from fastimagenet.training.optimizers.master_weights import LossScale, MasterWeights
from fastimagenet.training.step import graphs
from fastimagenet.training.step.averages import MovingAverage, RunningStatistics
from fastimagenet.training.step.compilation import Forward
from fastimagenet.training.step.graphs import GradientBuckets, HostState, bucket_bytes


class PassKind(NamedTuple):
    """Passes of one kind run the same kernels, so one graph serves them all."""

    images: int
    size: int
    last: bool  # of its step, so that the all-reduce and the update follow


def pass_kinds(shards: Sequence[Shard], size: int) -> list[PassKind]:
    return list(dict.fromkeys(PassKind(shard.images, size, shard is shards[-1]) for shard in shards))


class _Loss(nn.Module):
    """What DDP wraps. With the objective inside, gradients are averaged however it calls the network's layers."""

    def __init__(self, forward: Forward, objective: Objective) -> None:
        super().__init__()
        # A partial keeps a teacher's weights out of DDP's sight.
        self.run_network = forward
        self._objective = partial(objective)

    def forward(self, batch: TrainingBatch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        wrapper = self.run_network
        is_plain = wrapper.kernels == "torch" and not wrapper.compiled_shapes
        return split_terms(self._objective(wrapper.network if is_plain else wrapper, batch))


class Step:
    """Owns all that training changes. Nothing in a step waits for the device, and every rank ends it the same.

    A step is one forward and backward pass for each shard, the last of which goes on to the update. On the plain path
    Python launches each kernel and DDP averages the gradients. After `capture`, each pass is one CUDA graph.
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
        objective: Objective | None = None,
        no_decay: Collection[str] = (),
    ) -> None:
        self.recipe = recipe
        self.world = world
        self.dtype = dtype
        self.classes = classes
        self._seed = seed
        self.weights = MasterWeights(network, world.device, dtype, rate_factors(network, recipe, classes), no_decay)
        self.network = self.weights.network
        self.forward = Forward(self.network)
        self.scalars = Scalars(recipe, world.device)
        self.optimizer = build_optimizer(self.weights, recipe, self.scalars, world, seed)
        self.scale = LossScale(recipe.loss_scale, dtype, world.device)
        self.graph_pool: graphs.GraphPool | None = None
        self._graphs: dict[PassKind, tuple[TrainingBatch, Callable[[], None]]] = {}
        self._statistics = RunningStatistics(self.network, world)
        self._accumulates = shards_per_process(recipe.ranks, world.size) > 1
        self._objective = _on_device(objective or RecipeLoss(recipe), world.device, dtype)
        self._loss = _Loss(self.forward, self._objective)
        self._ddp = self._distribute() if world.grouped else None
        self._buckets: GradientBuckets | None = None
        self._augment = BatchAugmentation(recipe, classes)
        self._average = MovingAverage(self.weights, self._statistics) if recipe.ema else None
        self._loss_sum = torch.zeros((), device=world.device)
        self._gradient_norm = torch.zeros_like(self._loss_sum)
        self._term_sums: dict[str, torch.Tensor] = {}
        self._runs_user_code = bool(recipe.user_code())
        self._generators = [torch.default_generator]
        if world.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[world.device.index])

    def __call__(
        self,
        number: int,
        rate: float,
        shards: Sequence[Shard],
        take: Callable[[], Batch],
        *,
        dry_run: bool = False,
        epoch: int = 0,
    ) -> torch.Tensor:
        """Step `number` of the run, on one batch from `take` for each shard. Returns this process's mean loss.

        A dry run does all the work, and then skips the update.
        """
        self._clear_sums()
        for shard in shards:
            self.scalars.set(number, rate, shard.weight, len(shards), dry_run, epoch)
            self._seed_generators(derive_key("dropout", self._seed, number, shard.number))
            batch = self._training_batch(take())
            last = shard is shards[-1]
            if captured := self._graphs.get(PassKind(len(batch.images), batch.images.shape[-1], last)):
                inputs, replay = captured
                inputs.images.copy_(batch.images)
                inputs.targets.copy_(batch.targets)
                torch._foreach_copy_([inputs.labels, inputs.indices], [batch.labels, batch.indices])
                replay()
            else:
                self._pass(batch, last)
        return self._loss_sum / len(shards)

    def read_metrics(self, losses: Sequence[torch.Tensor]) -> dict[str, float]:
        """Return the figures of the steps that gave `losses`, which are all since the last call. The host waits.

        The loss and the objective's terms are means over those steps and all ranks. The gradient's norm is the last's.
        """
        passes = len(losses) * shards_per_process(self.recipe.ranks, self.world.size)
        own = torch.stack([torch.stack(list(losses)).mean(), *(each / passes for each in self._term_sums.values())])
        latest = {
            "gradient_norm": self._gradient_norm,
            "loss_scale": self.scale.value,
            "skipped_so_far": self.scale.skipped,
        }
        values = torch.cat([self.world.sum_(own) / self.world.size, torch.stack(list(latest.values()))]).tolist()
        self.clear_metrics()
        return dict(zip(["loss", *self._term_sums, *latest], [*values[:-1], int(values[-1])], strict=True))

    def clear_metrics(self) -> None:
        for total in self._term_sums.values():
            total.zero_()

    def host_state(self) -> HostState:
        return HostState(network=self.network, objective=self._objective)

    def capture(self, kinds: Iterable[PassKind]) -> None:
        """Record a graph for each of `kinds`, in place of any earlier ones. All ranks call this together."""
        self.release_graphs()
        self._buckets = GradientBuckets(self.weights, self.world.size) if self._ddp else None
        # Smaller passes then fit into the memory that the largest has taken.
        kinds = sorted(kinds, key=lambda kind: (kind.images * kind.size**2, kind.last), reverse=True)
        inputs = {kind: self._dry_run_batch(kind.images, kind.size) for kind in kinds}
        for kind in kinds:  # what the libraries set up at first use must not be recorded
            self._pass(inputs[kind], kind.last, self._buckets)
        self.graph_pool = pool = graphs.GraphPool(self.world.device)
        for kind in kinds:
            work = partial(self._pass, inputs[kind], kind.last, self._buckets, pool.mark)
            self._graphs[kind] = inputs[kind], pool.record(work)
            pool.keep_alive(self.host_state())

    def release_graphs(self) -> None:
        """Go back to the plain path. NCCL cannot shut down while a graph holds its collectives."""
        if self.graph_pool and graphs.has_failed_for_good(self.world.device):
            return  # destroying a graph would then abort the process, and the error would be lost
        pool = self.graph_pool
        self._graphs = {}
        self.graph_pool = None
        self._buckets = None
        if pool:
            pool.close()

    def try_augmentation(self, images: int, size: int) -> None:
        if self.recipe.augment:
            self._augment.warn_if_clamping(self.noise(images, (size, size)))

    def dry_run_alone(self, images: int, size: int) -> None:
        """Run a forward and backward pass that involves no other rank, so that its failure leaves none waiting."""
        self._pass(self._dry_run_batch(images, size), last=False)

    def update_without_gradients(self, number: int, rate: float) -> None:
        """Take the optimizer's part of a step in which every gradient is 0."""
        self.scalars.set(number, rate)
        torch._foreach_zero_([block.gradient for block in self.weights.blocks])
        self.optimizer.update(self.scale.value, self.scalars.dry_run.bool(), self.weights.gradient_norm())

    @property
    def kernels(self) -> Kernels:
        return self.forward.kernels

    def use_kernels(self, kernels: Kernels) -> None:
        """Any but torch's are for a network that `can_fuse`."""
        self.forward.kernels = kernels
        self.optimizer.fused = kernels == "folded" and triton_runs_on(self.world.device)

    @contextmanager
    def on_kernels(self, kernels: Kernels) -> Iterator[None]:
        before = self.kernels
        self.use_kernels(kernels)
        try:
            yield
        finally:
            self.use_kernels(before)

    def why_kernels_fail(self, kernels: Kernels, trial: Callable[[], str | None]) -> str | None:
        """Run `trial`, which involves no other rank, on `kernels`. Return any rank's objection or error."""
        try:
            with self.on_kernels(kernels):
                failure = trial()
        except SecondDerivativeError:
            failure = "the objective takes second derivatives, which they lack"
        except torch.OutOfMemoryError:
            failure = "trying them ran out of memory"
        except Exception as error:  # whatever importing Triton, or building its launcher with a C compiler, raises
            failure = f"Triton does not run them here: {first_line(error)}"
        return self.world.first_error(failure)

    def why_not_capturable(self, kinds: Iterable[PassKind]) -> str | None:
        """Why graphs could not repeat passes of these `kinds`, which have all run before. All ranks call this."""
        if self.optimizer.waits_for_the_device:
            return f"{self.recipe.optimizer} makes the host wait for each step's overflow check"
        # Every kind, since a layer may keep a table for one input size and replace it for the next.
        works = (partial(self._pass, self._dry_run_batch(kind.images, kind.size), last=False) for kind in kinds)
        reasons = (graphs.why_not_recordable(self.host_state, work, self.world.device) for work in works)
        return self.world.first_error(next(filter(None, reasons), None))

    def noise(self, count: int, shape: tuple[int, int], generator: torch.Generator | None = None) -> Batch:
        """A batch of random images and labels."""
        device = self.world.device
        images = torch.randn(count, *shape, 3, device=device, dtype=self.dtype, generator=generator)
        labels = torch.randint(self.classes, (count,), device=device, generator=generator)
        return Batch(images.permute(0, 3, 1, 2), labels, torch.zeros_like(labels))

    @contextmanager
    def buffers_kept(self) -> Iterator[None]:
        """Undo what passes on noise do to the network's buffers. A layer of the user's may update its own."""
        before = {name: buffer.clone() for name, buffer in self.network.named_buffers()}
        yield
        for name, buffer in self.network.named_buffers():
            if name in before and before[name].shape == buffer.shape:
                buffer.detach().copy_(before[name])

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

    def _pass(
        self,
        batch: TrainingBatch,
        last: bool,
        buckets: GradientBuckets | None = None,
        after_backward: Callable[[], None] = lambda: None,
    ) -> None:
        """The work that a graph records. Whatever differs between two passes of one kind has to be in a tensor."""
        by_ddp = bool(last and self._ddp and not buckets)
        by_buckets = buckets if last else None
        passes = self.scalars.passes if self._accumulates else None
        try:
            with (
                self._statistics.collecting(),
                # Even unsynchronised, DDP has torch.compile cut the network at each bucket, which lets them overlap.
                self._ddp.no_sync() if self._ddp and not by_ddp else nullcontext(),
                by_buckets.sending(passes) if by_buckets else nullcontext(),
            ):
                loss, terms = (self._ddp or self._loss)(batch)
                loss = loss * self.scalars.shard_weight
                (loss * self.scale.value).backward()
            after_backward()
            if by_buckets:
                by_buckets.receive()
            else:
                # DDP brings the mean over all passes and ranks; otherwise their sum builds up here.
                self.weights.collect_gradients(add=self._accumulates and not by_ddp)
        finally:
            self.weights.drop_network_gradients()
        self._loss_sum += loss.detach()
        for name, term in terms.items():
            if name not in self._term_sums:
                self._term_sums[name] = torch.zeros_like(self._loss_sum)
            self._term_sums[name] += term.detach() * self.scalars.shard_weight
        if last:
            self._update()

    def _update(self) -> None:
        scalars = self.scalars
        norm = self.weights.gradient_norm()
        # Both terms are the same on every rank, so all ranks skip together.
        overflowed = ~(norm + self._statistics.average(scalars.passes)).isfinite()
        dry_run = scalars.dry_run.bool()
        skip = overflowed | dry_run
        divisor = self.scale.value if self._ddp else self.scale.value * scalars.passes
        torch.div(norm, divisor, out=self._gradient_norm)
        self.optimizer.update(divisor, skip, norm)
        self._statistics.end_step(skip)
        if self._average:
            self._average.update(scalars.average_weight * ~skip)
        self.scale.update(overflowed, unless=dry_run)

    def _clear_sums(self) -> None:
        self._loss_sum.zero_()
        self._statistics.clear_sum()
        if self._accumulates:
            torch._foreach_zero_([block.gradient for block in self.weights.blocks])

    def _dry_run_batch(self, images: int, size: int) -> TrainingBatch:
        """Noise in tensors of its own. Until the next step, passes change nothing."""
        self.scalars.set(0, 0.0, dry_run=True)
        batch = self._training_batch(self.noise(images, (size, size)))
        return batch._replace(
            **{name: getattr(batch, name).clone() for name in ("images", "targets", "labels", "indices")}
        )

    def _training_batch(self, batch: Batch) -> TrainingBatch:
        return TrainingBatch(*self._augment(batch), batch.labels, batch.indices, self.scalars.epoch, self.scalars.step)

    def _seed_generators(self, key: int) -> None:
        """Make a pass's random numbers depend only on its place in the run, and not on which process makes it."""
        for generator in self._generators:
            generator.manual_seed(key)
        if self._runs_user_code:
            random.seed(key)
            np.random.seed(key % 2**32)

    def _distribute(self) -> DistributedDataParallel:
        # DDP would hand rank 0's statistics to the others; ours are averaged. torch 2.13 renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        options["bucket_cap_mb"] = bucket_bytes(self.weights) / 2**20
        ddp = DistributedDataParallel(self._loss, gradient_as_bucket_view=True, **options)
        for block in self.weights.blocks:
            # Random initial values can differ between kinds of CPU, and DDP has only evened out the network's.
            dist.broadcast(block.master, 0)
        if self._accumulates:
            ddp.register_comm_hook(None, self._reduce_accumulated)
        return ddp

    def _reduce_accumulated(self, _: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Earlier shards join each bucket as it fills, so the all-reduce still overlaps the last backward pass."""
        self.weights.fold_sum_into(bucket.parameters(), self.scalars.passes)  # type: ignore[arg-type]
        return allreduce_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]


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
