"""One update from one global batch."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from fastimagenet.loading.prefetch import Batch
from fastimagenet.loading.sampling import derive_key
from fastimagenet.schedule import Recipe
from fastimagenet.training.objective import Objective
from fastimagenet.training.shards import Shard, shards_per_process
from fastimagenet.training.step.average import MovingAverage
from fastimagenet.training.step.compilation import Forward
from fastimagenet.training.step.master_weights import MasterWeights
from fastimagenet.training.step.optimizers import make_optimizer
from fastimagenet.training.step.precision import LossScale
from fastimagenet.training.step.statistics import RunningStatistics
from fastimagenet.training.world import World


class Step:
    """Owns all that training changes. Nothing in a step waits for the device, and every rank ends it the same."""

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        world: World,
        dtype: torch.dtype,
        seed: int,
        *,
        classes: int = 1000,
        compiled_update: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self.world, self.dtype, self._seed = world, dtype, seed
        self.weights = MasterWeights(network, world.device, dtype)
        self.network = self.weights.network
        self.forward = Forward(self.network, cuda_graphs=cuda_graphs)
        self.optimizer = make_optimizer(self.weights, recipe, compiled=compiled_update)
        self.scale = LossScale(recipe.loss_scale, dtype, world.device)
        self._statistics = RunningStatistics(self.network, world)
        self._shards = shards_per_process(recipe.ranks, world.size)
        self._ddp = self._distribute() if world.grouped else None
        self._objective = Objective(recipe, classes)
        self._average = MovingAverage(self.weights, self._statistics, recipe.ema) if recipe.ema else None
        self._generators = [torch.default_generator]
        if world.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[world.device.index])

    def __call__(
        self, number: int, rate: float, shards: Sequence[Shard], take: Callable[[], Batch], *, rehearsal: bool = False
    ) -> torch.Tensor:
        """Step `number` of the run, on one batch from `take` for each shard. Returns this process's mean loss.

        A rehearsal does all the work, and then skips the update.
        """
        self._statistics.begin_step()
        loss = torch.zeros((), device=self.world.device)
        for shard in shards:
            last = shard is shards[-1]
            for generator in self._generators:
                generator.manual_seed(derive_key("dropout", self._seed, number, shard.number))
            with self._ddp.no_sync() if self._ddp and not last else nullcontext():
                images, targets = self._objective.mix(take())
                shard_loss = self._objective.loss((self._ddp or self.forward)(images), targets) * shard.weight
                (shard_loss * self.scale.value).backward()
            # DDP's last pass brings the mean over all shards and ranks; without DDP their sum builds up here.
            self.weights.collect_gradients(add=shard is not shards[0] and not (last and self._ddp))
            self._statistics.end_batch(last=last)
            loss += shard_loss.detach()

        # Both terms are the same on every rank, so all ranks skip together.
        overflowed = ~(self.weights.gradient_sum() + self._statistics.average(len(shards))).isfinite()
        skip = overflowed | rehearsal
        self.optimizer.update(rate, self.scale.value * (1 if self._ddp else len(shards)), skip)
        self._statistics.end_step(skip)
        if self._average:
            self._average.update(number, skip)
        if not rehearsal:
            self.scale.update(overflowed)
        return loss / len(shards)

    def as_published(self) -> AbstractContextManager[None]:
        """Within this, the network has the weights that are validated and saved at the end: the average, if any."""
        return self._average.in_network() if self._average else nullcontext()

    def published_state(self) -> dict[str, torch.Tensor]:
        state, averages = self.weights.state(), self._average.state() if self._average else {}
        live = self.network.state_dict(keep_vars=True)
        # By tensor and not by name, since a shared weight has several names.
        average_of = {live[name]: average for name, average in averages.items()}
        return {name: average_of.get(live[name], tensor) for name, tensor in state.items()}

    def state(self) -> dict[str, torch.Tensor]:
        """Live tensors: all that a checkpoint has to hold."""
        parts = {"model": self.weights.state(), "optimizer": self.optimizer.state(), "scale": self.scale.state()}
        if self._average:
            parts["ema"] = self._average.state()
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def load_state(self, saved: dict[str, torch.Tensor]) -> None:
        """What `saved` lacks starts afresh: it may be from another device or, if borrowed, another recipe."""
        for name, tensor in self.state().items():
            part, _, key = name.partition(".")
            if name in saved or part == "model":
                tensor.copy_(saved[name])
            elif part == "ema":
                tensor.copy_(saved[f"model.{key}"])
        self.weights.refresh_network()

    def _distribute(self) -> DistributedDataParallel:
        # DDP would hand rank 0's statistics to the others; ours are averaged. torch 2.13 renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        switch: dict = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        ddp = DistributedDataParallel(self.forward, gradient_as_bucket_view=True, **switch)
        for block in self.weights.blocks:
            # Random initial values can differ between kinds of CPU, and DDP has only evened out the network's.
            dist.broadcast(block.master, 0)
        if self._shards > 1:
            ddp.register_comm_hook(None, self._reduce_accumulated)
        return ddp

    def _reduce_accumulated(self, _: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """Earlier shards join each bucket as it fills, so the all-reduce still overlaps the last backward pass."""
        self.weights.fold_sum_into(bucket.parameters(), self._shards)  # type: ignore[arg-type]
        return allreduce_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]
