"""This process among the others that torchrun started: joining them, working and timing with them, and losing them."""

import datetime
import itertools
import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fastimagenet.distributed.gpus import claim_device
from fastimagenet.distributed.ranks import (
    DEFAULT_TIMEOUT,
    DeviceChoice,
    global_rank,
    local_ranks,
    rank_and_host,
    under_torchrun,
    world_size,
)
from fastimagenet.errors import LostPeerError, UserError, first_line

# `best_seconds` makes this many tries, or as many as begin within this time.
TRIES = 3
TRIES_SECONDS = 1.0
_FASTEST_GPU_HERTZ = 3e9

Value = TypeVar("Value")
# Later versions of torch have renamed it.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
# By address and port: the store at which the ranks meet, which stays open, and a count of the groups made on it.
_stores: dict[tuple[str | None, str | None], tuple[dist.Store, Iterator[int]]] = {}


@dataclass(frozen=True)
class World:
    """The ranks of a run. Every rank has to make the same calls, in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    grouped: bool = False  # under torchrun; even one rank then takes the path that many would
    group: Any = None  # torch's, where these ranks are not all that there are

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that prints."""
        return self.rank == 0

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.grouped:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather_rows_(self, rows: torch.Tensor) -> None:
        """Give every rank all of `rows`, of which each has filled the one with its number."""
        if self.grouped:
            _all_gather(rows.view(-1), rows[self.rank], self.group)

    def gather(self, own: Sequence[float]) -> list[list[float]]:
        """Return every rank's numbers."""
        if not self.grouped:
            return [list(own)]
        table = torch.zeros(self.size, len(own), pin_memory=self.device.type == "cuda")
        table[self.rank] = torch.tensor(own)
        return self.sum_(table.to(self.device, non_blocking=True)).tolist()

    def on_this_machine(self) -> "World":
        """The ranks that share this machine, or this one alone if the machines have unequal numbers of ranks."""
        counts = set(self.from_each(local_ranks))
        if not self.grouped or counts == {self.size}:
            return self
        if len(counts) > 1 or counts == {1}:
            return World(self.device)
        (count,) = counts
        return World(self.device, self.rank % count, count, grouped=True, group=dist.new_subgroups(count)[0])

    def greatest(self, value: float) -> float:
        tensor = torch.tensor(value, device=self.device)
        if self.grouped:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.item()

    def from_rank(self, rank: int, value: Value) -> Value:
        """The `value` that `rank` gave."""
        carried = [value]
        if self.grouped:
            dist.broadcast_object_list(carried, group=self.group, group_src=rank)
        return carried[0]

    def from_each(self, produce: Callable[[], Value]) -> list[Value]:
        """Run `produce` on every rank. All get all the results, or all raise the first UserError among them."""
        own: Any
        try:
            own = produce()
        except UserError as error:
            own = type(error)(f"{error} (on {platform.node()})" if self.rank else str(error))
        results = [own] * self.size
        if self.grouped:
            dist.all_gather_object(results, own, self.group)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def first_error(self, own: str | None) -> str | None:
        """The error of the lowest rank that has one."""
        return next(filter(None, self.from_each(lambda: own)), None)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


@contextmanager
def join_world(choice: DeviceChoice = "auto", timeout: int = DEFAULT_TIMEOUT) -> Iterator[World]:
    """Under torchrun, join the other ranks: over NCCL on GPUs, over Gloo on CPUs."""
    device = claim_device(choice)
    on_gpu = device.type == "cuda"
    # CUDA cannot capture its default stream, and DDP ties the backward pass to the stream that it was built on.
    with torch.cuda.stream(torch.cuda.Stream(device)) if on_gpu else nullcontext():
        if dist.is_initialized():  # by the program that called us, which will also end it
            yield World(device, dist.get_rank(), dist.get_world_size(), grouped=True)
            return
        if not under_torchrun():
            yield World(device)
            return
        backend = "nccl" if on_gpu else "gloo"
        patience = datetime.timedelta(seconds=timeout)
        starting = True
        try:
            store = _fresh_store(patience)
            dist.init_process_group(
                backend,
                timeout=patience,
                world_size=world_size(),
                rank=global_rank(),
                store=store,
                device_id=device if on_gpu else None,
            )
            world = World(device, dist.get_rank(), dist.get_world_size(), grouped=True)
            world.greatest(0.0)  # NCCL opens its connections for the first collective
            starting = False
            yield world
        except RuntimeError as error:
            if not is_lost_peer(error):
                raise
            raise collective_failure(error, starting) from None
        # Not after an error: tearing down can wait for ranks that are stuck in a collective.
        dist.destroy_process_group()


def _fresh_store(patience: datetime.timedelta) -> dist.Store:
    """A script may train and then evaluate. Its second group must not find the first one's addresses."""
    address = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if address not in _stores:
        _stores[address] = next(dist.rendezvous("env://", timeout=patience))[0], itertools.count()
    store, joins = _stores[address]
    return dist.PrefixStore(f"fastimagenet/{next(joins)}", store)


def is_lost_peer(error: BaseException) -> bool:
    """Whether this is only the echo of another rank's failure. Gloo's errors have no type of their own."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))


def collective_failure(error: RuntimeError, starting: bool) -> UserError:
    """The error to end with after a collective has failed. NCCL's own account of the cause is kept."""
    rank = rank_and_host()
    text = str(error)
    cause = re.sub(r"^\[\S+\] ", "", first_line(error)).partition(". ")[0]
    if last_error := re.search(r"Last error:\s*(?!Exception raised)(\S.*)", text):
        cause += f". Last error: {last_error[1].strip().rstrip('.')}"
    if "/dev/shm" in cause:
        remedy = "Give it more shared memory: in Docker, with --shm-size=8g or --ipc=host."
        return UserError(f"{rank} could not set up NCCL: {cause}. {remedy}")
    if starting and "NCCL error" in text and "ncclRemoteError" not in text:
        return UserError(f"{rank} could not set up NCCL: {cause}. Run again with NCCL_DEBUG=INFO to learn more.")
    return LostPeerError(
        f"{rank} lost the other ranks: {cause}. Look for an earlier error on another machine, or raise --timeout if "
        "they are only slow. The same command resumes the run."
    )


# Timing. Ranks that decide by a time all take the slowest one's, so that they decide alike.


def seconds_for(work: Callable[[], object], world: World, count: int = 1) -> float:
    """Return how long this rank and its device take to do `work` `count` times."""
    world.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        work()
    world.synchronize()
    return time.perf_counter() - started


def queued_seconds(work: Callable[[], object], host_seconds: float) -> Callable[[], float]:
    """Queue `work` on a GPU, and return a function that waits for it and gives the GPU's time.

    The GPU idles for the `host_seconds` that the launches take, and then runs the kernels back to back, as in a graph.
    """
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int(host_seconds * _FASTEST_GPU_HERTZ))
    start.record()
    work()
    end.record()

    def seconds() -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return seconds


def device_seconds(work: Callable[[], object], world: World) -> float:
    """Return about how long `work` would take as a CUDA graph, on the slowest rank."""
    launching = min(seconds_for(work, world), TRIES_SECONDS / 4)  # a first call may also load or tune kernels
    on_gpu = world.device.type == "cuda"
    # The better of two, since a host that stalls would add to the GPU's time.
    tries = (queued_seconds(work, launching)() if on_gpu else seconds_for(work, world) for _ in range(2))
    return world.greatest(min(tries))


def mean_seconds(work: Callable[[], object], seconds: float, world: World) -> float:
    """Return this rank's mean time for `work`, over about `seconds`. All ranks do it equally often, at least twice."""
    done = 0
    own = 0.0
    slowest = world.greatest(0.0)
    while slowest < seconds or done < 2:
        # In growing rounds, since a GPU that is waited for after each call would seem slower than it is.
        count = max(1, min(2 * done, int((seconds - slowest) * done / slowest))) if done else 1
        done += count
        own += seconds_for(work, world, count)
        slowest = world.greatest(own)
    return own / done


def best_seconds(timed: Callable[[], float], world: World) -> float:
    """Return the best of a few tries, each as long as its slowest rank took."""
    tries: list[float] = []
    while len(tries) < TRIES and sum(tries) < TRIES_SECONDS:
        tries.append(world.greatest(timed()))
    return min(tries)
