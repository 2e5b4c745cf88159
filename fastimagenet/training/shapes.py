"""The batch shapes that a run trains on, and timing a step of each on noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastimagenet.distributed.timing import best_seconds, device_seconds, seconds_for
from fastimagenet.schedule import Epoch, Phase
from fastimagenet.training.shards import Shard
from fastimagenet.training.step.step import PassKind, Step, pass_kinds


@dataclass(eq=False)
class Shape:
    """One image size and batch."""

    first: Epoch  # that has it
    shards: Sequence[Shard]  # of this process
    steps: int = 0  # that are still to come

    @property
    def size(self) -> int:
        return self.first.phase.size

    @property
    def batch(self) -> int:
        return self.first.phase.batch

    @property
    def kinds(self) -> list[PassKind]:
        return pass_kinds(self.shards, self.size)

    @property
    def sample(self) -> list[Shard]:
        """At most three shards, which between them make every kind of pass that all would."""
        early = sorted(self.shards[:-1], key=lambda shard: shard.images)
        del early[1:-1]
        return [*early, self.shards[-1]]

    def __str__(self) -> str:
        return f"{self.batch} images of {self.size} pixels"

    def dry_run(self, step: Step) -> float:
        """Take a step that changes nothing, and return about how long a whole one would take this rank."""
        sample = self.sample
        batches = [step.noise(shard.images, (self.size, self.size)) for shard in sample]
        seconds = seconds_for(lambda: step(0, 0.0, sample, iter(batches).__next__, dry_run=True), step.world)
        return seconds * len(self.shards) / len(sample)

    def seconds_a_step(self, step: Step) -> float:
        return best_seconds(lambda: self.dry_run(step), step.world)

    def seconds_for_passes(self, step: Step) -> float:
        """About how long a step's forward and backward passes would take as graphs, without capturing them."""
        return len(self.shards) * device_seconds(
            lambda: step.dry_run_alone(self.shards[-1].images, self.size), step.world
        )


def shapes_of(epochs: Sequence[Epoch], shards: Mapping[Phase, Sequence[Shard]]) -> dict[tuple[int, int], Shape]:
    """The shapes of `epochs` in order of appearance, by size and batch."""
    shapes: dict[tuple[int, int], Shape] = {}
    for epoch in epochs:
        phase = epoch.phase
        shapes.setdefault((phase.size, phase.batch), Shape(epoch, shards[phase])).steps += epoch.steps
    return shapes
