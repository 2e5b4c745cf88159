"""What a run warns of as it trains: that it waits for data or for one rank, or that top-1 hides rare classes."""

import logging
import platform
import resource
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastimagenet.distributed.ranks import cpus_per_rank
from fastimagenet.inference.validation import AnyScore, Score
from fastimagenet.training.callbacks import Callback, Metrics, Run
from fastimagenet.training.context import OpenRun
from fastimagenet.utils.limits import available_cpus

# A warning needs this many windows in a row, each this long, so that a hiccup gives none.
WINDOWS = 3
WINDOW_SECONDS = 4.0
WAIT_SHARE = 0.2
STRAGGLER_RATIO = 1.3
# Threads that keep this share of their cores busy are short of cores, and not of bytes.
BUSY_SHARE = 0.7
# ImageNet's largest class has under twice the images of its smallest.
IMBALANCE_RATIO = 10
# A gap between top-1 and the mean over the classes, in points, that changes what a reader would conclude.
MISLEADING_GAP = 10.0

log = logging.getLogger(__name__)


class Usage(NamedTuple):
    """One rank's figures over some steps."""

    seconds: float
    waiting: float
    working: float
    cpu: float  # seconds, of all its threads
    reads: float  # page faults that needed storage, and blocks read


class RankResources(NamedTuple):
    host: str
    workers: int
    cores: int  # its share
    machine_cores: int  # that the job may use there


class SlownessWarning(Callback):
    """Gathers every rank's usage at each logged step, and has it watched."""

    def __init__(self, context: OpenRun) -> None:
        self._world = context.world
        self._timer = context.timer
        own = RankResources(platform.node(), context.renderer.workers, cpus_per_rank(), available_cpus())
        self._watch = SlownessWatch(self._world.from_each(lambda: own))

    def on_start(self, run: Run) -> None:
        self._before = _counters()

    def on_epoch(self, run: Run, metrics: Metrics) -> None:
        self._before = _counters()  # validation is no part of it

    def on_log(self, run: Run, metrics: Metrics) -> None:
        before = self._before
        self._before = _counters()
        counters = zip(self._world.gather((self._before - before).tolist()), self._timer.laps, strict=True)
        self._watch.observe([Usage(seconds, *lap, cpu, reads) for (seconds, cpu, reads), lap in counters])


def _counters() -> np.ndarray:
    own = resource.getrusage(resource.RUSAGE_SELF)
    return np.array([time.monotonic(), own.ru_utime + own.ru_stime, own.ru_majflt + own.ru_inblock])


class SlownessWatch:
    """Gives each kind of warning once."""

    def __init__(self, resources: Sequence[RankResources]) -> None:
        self._resources = resources
        self._window = np.zeros((len(resources), len(Usage._fields)))
        self._recent: list[np.ndarray] = []
        self._warned_of_data = self._warned_of_rank = False

    def observe(self, usages: Sequence[Usage]) -> None:
        self._window = self._window + np.array(usages)
        if Usage(*self._window[0]).seconds < WINDOW_SECONDS:
            return
        self._recent = [*self._recent, self._window][-WINDOWS:]
        self._window = np.zeros_like(self._window)
        if len(self._recent) < WINDOWS:
            return
        windows = [[Usage(*row) for row in window] for window in self._recent]
        overall = [Usage(*row) for row in np.sum(self._recent, axis=0)]
        starved = all(max(each.waiting / each.seconds for each in window) >= WAIT_SHARE for window in windows)
        if starved and not self._warned_of_data:
            self._warned_of_data = True
            self._warn_of_data(overall)
        stragglers = [straggler([each.working for each in window]) for window in windows]
        found = [each for each in stragglers if each]
        if len(found) == WINDOWS and len({rank for rank, _ in found}) == 1 and not self._warned_of_rank:
            self._warned_of_rank = True
            log.warning(
                "Rank %d on %s takes %.1f times as long over a batch as the others, which wait for it. Its device is "
                "likely throttled, or shared with another program. `fastimagenet doctor` measures each rank alone.",
                found[0][0],
                self._resources[found[0][0]].host,
                statistics.mean(ratio for _, ratio in found),
            )

    def _warn_of_data(self, usages: Sequence[Usage]) -> None:
        rank = max(range(len(usages)), key=lambda each: usages[each].waiting)
        usage = usages[rank]
        own = self._resources[rank]
        cores = usage.cpu / usage.seconds
        if cores >= BUSY_SHARE * min(own.workers, own.cores):
            cause = (
                f"decoding: its {own.workers} loader threads are busy, on {own.cores} cores. Give it more of "
                "either, or read a smaller stored size or one packed with --encoding blocks"
            )
        elif usage.reads:
            cause = "the disk: its threads wait for reads. Unless the store is only cold, move it to a local SSD"
        else:
            cause = (
                f"too few cores: it gets {cores:.1f} of the {own.machine_cores} that the job may use there. "
                "Allow the job more, or stop what else is running"
            )
        log.warning(
            "Rank %d on %s has waited for data %.0f%% of the last %.0f s. The likely cause is %s. "
            "`fastimagenet doctor` measures each part.",
            *(rank, own.host, 100 * usage.waiting / usage.seconds, usage.seconds, cause),
        )


def straggler(seconds: Sequence[float]) -> tuple[int, float] | None:
    """The rank that takes much longer over the same work than the others do, and how many times as long."""
    slowest = int(np.argmax(seconds))
    others = [each for rank, each in enumerate(seconds) if rank != slowest]
    if others and (usual := statistics.median(others)) and seconds[slowest] >= STRAGGLER_RATIO * usual:
        return slowest, seconds[slowest] / usual
    return None


class ImbalanceWarning(Callback):
    """It is silent on a multi-label store, where rare classes are usual, and mAP does not hide them."""

    def __init__(self, context: OpenRun) -> None:
        self._counts = None if context.store.multi_label else np.bincount(context.store.labels("train"))
        self._score: Score | None = None

    def on_start(self, run: Run) -> None:
        if self._counts is None:
            return
        most = self._counts.max()
        fewest = self._counts[self._counts > 0].min()
        if most >= IMBALANCE_RATIO * fewest and (run.recipe.sampling, run.recipe.class_weights) == ("shuffle", "none"):
            log.warning(
                "The classes have from %d to %d training images, so the rare ones may not be learnt. "
                'Try sampling = "balanced" or class_weights = "balanced". '
                "metrics.jsonl has the mean accuracy over the classes as mean_per_class.",
                *(fewest, most),
            )

    def on_validation(self, run: Run, score: AnyScore) -> None:
        self._score = score if isinstance(score, Score) else None

    def on_end(self, run: Run) -> None:
        if (score := self._score) and score.top1 - score.mean_per_class >= MISLEADING_GAP:
            log.warning(
                "Top-1 is %.1f%%, but the mean over the classes is only %.1f%%, and %d of %d classes are at 0%%.",
                *(score.top1, score.mean_per_class, [*score.per_class.values()].count(0), len(score.per_class)),
            )
