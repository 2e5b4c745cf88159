"""The time that the rest of a run will take."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fastimagenet.schedule import Epoch, Phase
from fastimagenet.training.data import training_shape, validation_shape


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
        """The mean of all that has run, which keeps the forecast steady.

        For a shape that has not, it is the rehearsal's figure, corrected by how far that was off for those that have.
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
        steps, validations = Counter[Hashable](), Counter[Hashable]()
        for each in coming:
            steps[training_shape(each.phase)] += each.steps - (steps_done if each is coming[0] else 0)
            if each.validates:
                validations[validation_shape(each.phase)] += 1
        return (
            sum(count * self._training.each(shape) for shape, count in steps.items())
            + sum(count * self._validation.each(shape) for shape, count in validations.items())
            + len(coming) * self._save_seconds / max(self._saves, 1)
        )
