"""Timing work that all ranks do together, for the fast path, the time left and the doctor."""

import time
from collections.abc import Callable

import torch

from fastimagenet.distributed.world import World

# `best_seconds` makes this many tries, or as many as begin within this time.
TRIES = 3
TRIES_SECONDS = 1.0
_FASTEST_GPU_HERTZ = 3e9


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
    """Return the best of a few tries, each as long as its slowest rank took, so that all ranks decide alike."""
    tries: list[float] = []
    while len(tries) < TRIES and sum(tries) < TRIES_SECONDS:
        tries.append(world.greatest(timed()))
    return min(tries)
