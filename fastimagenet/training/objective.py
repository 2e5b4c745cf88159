"""What training minimises: the batch after mixup or cutmix, and the loss of a network on it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import v2

from fastimagenet.loading.prefetch import Batch
from fastimagenet.schedule import Recipe


class TrainingBatch(NamedTuple):
    images: torch.Tensor
    targets: torch.Tensor  # the labels or, after mixing, each class's share
    labels: torch.Tensor


# Runs the network on the batch, and returns the mean loss over its images.
Objective = Callable[[nn.Module, TrainingBatch], torch.Tensor]


class Mixer:
    """Mixup or cutmix within a batch, on its device. It draws from torch's CPU generator, so no graph records it."""

    def __init__(self, recipe: Recipe, classes: int) -> None:
        self._mixup = v2.MixUp(alpha=recipe.mixup, num_classes=classes) if recipe.mixup else None
        self._cutmix = v2.CutMix(alpha=recipe.cutmix, num_classes=classes) if recipe.cutmix else None
        self._cutmix_share = recipe.mix_switch

    def __call__(self, batch: Batch) -> TrainingBatch:
        transform = self._mixup or self._cutmix
        if self._mixup and self._cutmix and torch.rand(()) < self._cutmix_share:
            transform = self._cutmix
        if transform is None:
            return TrainingBatch(batch.images, batch.labels, batch.labels)
        images, shares = transform(batch.images, batch.labels)
        return TrainingBatch(images.contiguous(memory_format=torch.channels_last), shares, batch.labels)


class RecipeLoss:
    """The objective that a recipe's `loss` and `label_smoothing` describe."""

    def __init__(self, recipe: Recipe) -> None:
        self._bce, self._smoothing = recipe.loss == "bce", recipe.label_smoothing

    def __call__(self, network: nn.Module, batch: TrainingBatch) -> torch.Tensor:
        logits, targets = network(batch.images).float(), batch.targets
        if not self._bce:
            return F.cross_entropy(logits, targets, label_smoothing=self._smoothing)
        shares = targets if targets.ndim == 2 else torch.zeros_like(logits).scatter_(1, targets[:, None], 1.0)
        smoothed = shares * (1 - self._smoothing) + self._smoothing / logits.shape[1]
        # Summed over the classes, so that the rates of cross-entropy carry over.
        return F.binary_cross_entropy_with_logits(logits, smoothed, reduction="sum") / len(logits)
