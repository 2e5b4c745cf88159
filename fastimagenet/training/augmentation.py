"""What happens to a batch on the device before the objective: the user's `augment`, then mixup or cutmix."""

import logging
from collections.abc import Callable

import torch
from torchvision.transforms import v2

from fastimagenet import user_code
from fastimagenet.errors import UserError
from fastimagenet.loading.prefetch import Batch
from fastimagenet.schedule import Recipe

# From (images, labels) to images, or to (images, targets).
Augment = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | tuple[torch.Tensor, torch.Tensor]]

# Enough to catch a transform that is applied to only some batches.
CLAMPING_TRIES = 16

log = logging.getLogger(__name__)


class BatchAugmentation:
    """This runs outside the step's CUDA graph, so it may draw random numbers on the CPU."""

    def __init__(self, recipe: Recipe, classes: int) -> None:
        self._recipe, self._classes = recipe, classes
        self._augment: Augment | None = None
        if recipe.augment:
            self._augment = user_code.load_callable("augment", recipe.augment, "images", "labels")
        self._mixup = v2.MixUp(alpha=recipe.mixup, num_classes=classes) if recipe.mixup else None
        self._cutmix = v2.CutMix(alpha=recipe.cutmix, num_classes=classes) if recipe.cutmix else None

    def __call__(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the images and their targets: the labels or, where they can be mixed, each class's share."""
        images, targets = batch.images, batch.labels
        if self._augment:
            images, targets = self._checked(self._augment(images, targets), batch)
        mix = self._mixup or self._cutmix
        if self._mixup and self._cutmix and torch.rand(()) < self._recipe.mix_switch:
            mix = self._cutmix
        if mix:
            images, targets = mix(images, targets)
        return images.contiguous(memory_format=torch.channels_last), targets

    def warn_if_clamping(self, noise: Batch) -> None:
        """Colour transforms take floats to be from 0 to 1, and so cut off most of a normalised image."""
        assert self._augment
        for _ in range(CLAMPING_TRIES):
            images, _ = self._checked(self._augment(noise.images.clone(), noise.labels.clone()), noise)
            low, high = images.flatten(1).aminmax(dim=1)
            if ((low >= 0) & (low < high) & (high <= 1)).any():
                log.warning(
                    "augment %r cuts the normalised images down to the range 0 to 1, so they no longer look like the "
                    "validation images. For colour changes, use the recipe's color_jitter or randaugment.",
                    self._recipe.augment,
                )
                return

    def _checked(self, result: object, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """A graph needs every batch in one shape, so targets that the user returns always become shares."""
        images, *rest = result if isinstance(result, tuple | list) and len(result) == 2 else [result]
        count = len(batch.labels)
        if not (torch.is_tensor(images) and images.shape == batch.images.shape):
            raise self._misfit(images, f"images of the shape that it was given, {list(batch.images.shape)}")
        if not rest:
            return images.to(batch.images.dtype), batch.labels
        targets = rest[0]
        if torch.is_tensor(targets) and targets.shape == (count,) and targets.dtype == torch.int64:
            targets = torch.zeros(count, self._classes, device=targets.device).scatter_(1, targets[:, None], 1.0)
        if not (torch.is_tensor(targets) and targets.shape == (count, self._classes)):
            raise self._misfit(targets, f"targets that are {count} labels, or shares of shape {[count, self._classes]}")
        return images.to(batch.images.dtype), targets.float()

    def _misfit(self, value: object, wanted: str) -> UserError:
        found = f"a tensor of shape {list(value.shape)}" if torch.is_tensor(value) else f"a {type(value).__name__}"
        return UserError(f"augment {self._recipe.augment!r} returned {found}. It must return {wanted}.")
