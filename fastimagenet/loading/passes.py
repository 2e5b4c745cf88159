"""The batches of one rank's pass through a `Loader`."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from fastimagenet.loading.framing import Framing
from fastimagenet.loading.plans import Plan, TrainingPlanner, ValidationBatch, ValidationPlanner, joined


class PassPlanner:
    """Combines either order, shuffled or stored, with either kind of crop, random or central."""

    def __init__(
        self,
        random: TrainingPlanner,
        framing: Framing,
        batch: int,
        rank: int,
        world_size: int,
        *,
        shuffle: bool,
        augment: bool,
        rect: bool,
        views: int,
        drop_last: bool,
    ) -> None:
        self._random, self._batch, self._rank, self._world_size = random, batch, rank, world_size
        self._shuffle, self._augment, self._views = shuffle, augment, views
        self._ordered = ValidationPlanner(random.images, random.size, batch, rect, rank, world_size, framing)
        if drop_last:
            self.steps = len(random.images) // (batch * world_size)
        else:
            self.steps = math.ceil(len(random.images) / (batch * world_size)) if shuffle else len(self._ordered.batches)
        self.images = self.steps * batch if shuffle or drop_last else sum(len(b.samples) for b in self._ordered.batches)

    def samples(self, epoch: int, step: int) -> np.ndarray:
        if self._shuffle:
            return self._random.samples(epoch, self._start(step), self._batch)
        return self._ordered.batches[step].samples

    def plan(self, epoch: int, step: int) -> Plan:
        """Plan one batch. With several views, it holds all the first views, then all the second, and so on."""
        samples, size = self.samples(epoch, step), self._random.size
        if self._augment:
            return joined([self._random.crop(samples, epoch, self._start(step), view) for view in range(self._views)])
        shape = (size, size) if self._shuffle else self._ordered.batches[step].shape
        return self._ordered.plan(ValidationBatch(samples, shape))

    def plans_from(self, first_epoch: int, first_step: int) -> Iterator[Plan]:
        for epoch in itertools.count(first_epoch):
            for step in range(first_step if epoch == first_epoch else 0, self.steps):
                yield self.plan(epoch, step)

    def _start(self, step: int) -> int:
        return (step * self._world_size + self._rank) * self._batch
