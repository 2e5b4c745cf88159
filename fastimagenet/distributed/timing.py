"""Timing work that all ranks do together, for the fast path, the time left and the doctor."""

import time
from collections.abc import Callable

from fastimagenet.distributed.world import World

# `best_seconds` makes this many tries, or as many as begin within this time.
TRIES, TRIES_SECONDS = 3, 1.0


def seconds_for(work: Callable[[], object], world: World, count: int = 1) -> float:
    """Return how long this rank and its device take to do `work` `count` times."""
    world.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        work()
    world.synchronize()
    return time.perf_counter() - started


def mean_seconds(work: Callable[[], object], seconds: float, world: World) -> float:
    """Return this rank's mean time for `work`, over about `seconds`. All ranks do it equally often, at least twice."""
    done, own, slowest = 0, 0.0, world.greatest(0.0)
    while slowest < seconds or done < 2:
        # In growing rounds, since a GPU that is waited for after each call would seem slower than it is.
        count = max(1, min(2 * done, int((seconds - slowest) * done / slowest))) if done else 1
        done, own = done + count, own + seconds_for(work, world, count)
        slowest = world.greatest(own)
    return own / done


def best_seconds(timed: Callable[[], float], world: World) -> float:
    """Return the best of a few tries, each as long as its slowest rank took, so that all ranks decide alike."""
    tries: list[float] = []
    while len(tries) < TRIES and sum(tries) < TRIES_SECONDS:
        tries.append(world.greatest(timed()))
    return min(tries)
