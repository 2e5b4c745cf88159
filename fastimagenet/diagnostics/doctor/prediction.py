"""Splitting a recipe's predicted time by cause, from the speeds that the doctor has measured."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fastimagenet.diagnostics.doctor.checks import CACHE_SHARE
from fastimagenet.diagnostics.doctor.figures import Prediction, Speeds
from fastimagenet.diagnostics.forecast import training_seconds, validation_seconds
from fastimagenet.schedule import Epoch
from fastimagenet.training.data import training_shape, validation_shape

# A step waits for its host when launching it takes this share of its time.
HOST_SHARE = 0.85


def shapes_to_measure(epochs: Sequence[Epoch]) -> list[Epoch]:
    """An epoch for each shape at either end of a phase. Those within a ramp of sizes are interpolated."""
    first_of: dict[object, Epoch] = {}
    for phase in _by_phase(epochs):
        for epoch in (phase[0], phase[-1]):
            first_of.setdefault(shape_of(epoch), epoch)
    return list(first_of.values())


def shape_of(measured: Epoch | Speeds) -> object:
    return training_shape(measured.phase), validation_shape(measured.phase)


def predict(epochs: Sequence[Epoch], speeds: Sequence[Speeds], start: float, memory: int) -> Prediction:
    by_shape = {shape_of(each): each for each in speeds}
    shares = {each.number: mix for phase in _by_phase(epochs) for each, mix in _mixes(phase, by_shape)}

    def interpolated(epoch: Epoch, figure: Callable[[Speeds], float]) -> float:
        return sum(share * figure(each) for each, share in shares[epoch.number])

    def in_all(an_image: Callable[[Speeds], float], over: Sequence[Epoch] = epochs) -> float:
        return training_seconds(over, lambda epoch: epoch.global_batch * interpolated(epoch, an_image))

    disk, read = 0.0, set()
    for epoch in epochs:
        stored = shares[epoch.number][0][0].disk
        assert stored
        missing = max(1 - CACHE_SHARE * memory / stored.nbytes, 0)
        an_image = missing / (stored.cold or stored.now) if stored in read else 1 / stored.now
        disk += max(epoch.steps * epoch.global_batch * an_image - in_all(_together, [epoch]), 0)
        read.add(stored)
    ranks = range(len(speeds[0].models))
    return Prediction(
        start=start,
        training=in_all(_together),
        disk=disk,
        validation=validation_seconds(epochs, lambda epoch: interpolated(epoch, lambda each: each.validation_seconds)),
        loaders=[in_all(lambda each, rank=rank: 1 / each.loaders[rank]) / len(ranks) for rank in ranks],  # type: ignore[misc]
        models=[in_all(lambda each, rank=rank: 1 / each.models[rank]) / len(ranks) for rank in ranks],  # type: ignore[misc]
        waiting=in_all(lambda each: each.waiting * _together(each)),
        exposed_all_reduce=in_all(_exposed_all_reduce),
        host_bound=in_all(_host_bound),
        images=sum(epoch.steps * epoch.global_batch for epoch in epochs),
    )


def _together(speeds: Speeds) -> float:
    assert speeds.together
    return 1 / speeds.together


def _exposed_all_reduce(speeds: Speeds) -> float:
    """Return the all-reduce's time that the backward pass does not hide: what neither model nor loader explains."""
    assert speeds.model
    unexplained = (1 - speeds.waiting) * _together(speeds) - 1 / speeds.model
    return float(np.clip(unexplained, 0, 1 / speeds.all_reduce)) if speeds.all_reduce else 0.0


def _host_bound(speeds: Speeds) -> float:
    assert speeds.model
    return 1 / speeds.model if speeds.host and HOST_SHARE * speeds.host <= speeds.model else 0.0


def _by_phase(epochs: Sequence[Epoch]) -> list[list[Epoch]]:
    return [list(group) for _, group in itertools.groupby(epochs, lambda epoch: epoch.phase_number)]


def _mixes(phase: list[Epoch], by_shape: dict[object, Speeds]) -> Iterator[tuple[Epoch, list[tuple[Speeds, float]]]]:
    """Yield each epoch with the weights of its phase's first and last shape, interpolated by pixels."""
    first, last = (by_shape[shape_of(epoch)] for epoch in (phase[0], phase[-1]))
    span = last.phase.size**2 - first.phase.size**2
    for epoch in phase:
        share = (epoch.phase.size**2 - first.phase.size**2) / span if span else 0.0
        yield epoch, [(first, 1 - share), (last, share)]
