"""Predicting a run's time from that of its steps and validations, for the time left and for the doctor."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from fastimagenet.schedule import Epoch, Phase
from fastimagenet.training.data import training_shape, validation_shape


def training_seconds(epochs: Sequence[Epoch], a_step: Callable[[Epoch], float], steps_done: int = 0) -> float:
    """Return the time of the steps of `epochs`, less the `steps_done` of the first."""
    return sum((epoch.steps - steps_done * (epoch is epochs[0])) * a_step(epoch) for epoch in epochs)


def validation_seconds(epochs: Sequence[Epoch], a_validation: Callable[[Epoch], float]) -> float:
    return sum(a_validation(epoch) for epoch in epochs if epoch.validates)


@dataclass
class Costs:
    """Seconds for one step or one validation, by shape."""

    in_preflight: dict[Hashable, float] = field(default_factory=dict)
    _counts: Counter[Hashable] = field(default_factory=Counter)
    _seconds: dict[Hashable, float] = field(default_factory=dict)

    def add(self, shape: Hashable, count: int, seconds: float) -> None:
        self._counts[shape] += count
        self._seconds[shape] = self._seconds.get(shape, 0.0) + seconds

    def each(self, shape: Hashable) -> float:
        """Return the mean time so far, which keeps the forecast steady.

        A shape that has not run yet gets the preflight's time, scaled by how far that was off for the others.
        """
        if shape in self._seconds:
            return self._seconds[shape] / self._counts[shape]
        expected = sum(self.in_preflight[seen] * count for seen, count in self._counts.items())
        return self.in_preflight[shape] * (sum(self._seconds.values()) / expected if expected else 1.0)


class Forecast:
    def __init__(self, epochs: Sequence[Epoch], training: Costs, validation: Costs) -> None:
        self._epochs, self._training, self._validation = epochs, training, validation
        self._saves, self._save_seconds = 0, 0.0

    def trained(self, epoch: Epoch, steps: int, seconds: float) -> None:
        self._training.add(training_shape(epoch.phase), steps, seconds)

    def validated(self, phase: Phase, seconds: float) -> None:
        self._validation.add(validation_shape(phase), 1, seconds)

    def saved(self, seconds: float) -> None:
        self._saves, self._save_seconds = self._saves + 1, self._save_seconds + seconds

    def seconds_left(self, epoch: int, steps_done: int) -> float:
        coming = self._epochs[epoch:]
        return (
            training_seconds(coming, lambda each: self._training.each(training_shape(each.phase)), steps_done)
            + validation_seconds(coming, lambda each: self._validation.each(validation_shape(each.phase)))
            + len(coming) * self._save_seconds / max(self._saves, 1)
        )
