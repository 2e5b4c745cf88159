"""Timing work that all ranks repeat together."""

import time
from collections.abc import Callable

from fastimagenet.distributed.world import World


def seconds_each(work: Callable[[], object], seconds: float, world: World) -> float:
    """This rank's mean time for `work`, over about `seconds`. Every rank does it equally often, and at least twice."""
    done, own, slowest = 0, 0.0, world.greatest(0.0)
    while slowest < seconds or done < 2:
        # In growing rounds, since a GPU that is waited for after each call would seem slower than it is.
        count = max(1, min(2 * done, int((seconds - slowest) * done / slowest))) if done else 1
        started = time.perf_counter()
        for _ in range(count):
            work()
        world.synchronize()
        done, own = done + count, own + time.perf_counter() - started
        slowest = world.greatest(own)
    return own / done
