"""What training minimises. An objective runs the network on a batch, and returns the loss."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fastimagenet.errors import UserError
from fastimagenet.models.outputs import logits_of
from fastimagenet.schedule import Recipe

# The keys that metrics.jsonl already has, and that an objective's terms would overwrite.
_RESERVED_NAMES = {
    *("kind", "epoch", "step", "hours", "phase", "size", "images_seen", "lr", "images_per_second", "seconds"),
    *("eta_seconds", "gradient_norm", "loss_scale", "skipped_so_far"),
}


class TrainingBatch(NamedTuple):
    """What an objective is given. Everything is a tensor on the device, so that a CUDA graph sees it change."""

    images: torch.Tensor  # N x 3 x H x W, normalised, in the recipe's precision
    targets: torch.Tensor  # the labels or, after mixup or cutmix, each class's share (N x classes)
    labels: torch.Tensor
    indices: torch.Tensor  # each image's position among the store's training images
    epoch: torch.Tensor  # from 0
    step: torch.Tensor  # of the whole run, from 0


# Returns the mean loss over the batch, or a dict of "loss" and other terms to log.
Objective = Callable[[nn.Module, TrainingBatch], torch.Tensor | Mapping[str, torch.Tensor]]


class RecipeLoss:
    """The built-in objective, which the recipe's `loss`, `label_smoothing` and `class_weights` describe."""

    def __init__(self, recipe: Recipe, class_weights: torch.Tensor | None = None) -> None:
        self._bce, self._smoothing, self._class_weights = recipe.loss == "bce", recipe.label_smoothing, class_weights

    def __call__(self, network: nn.Module, batch: TrainingBatch) -> torch.Tensor:
        return self.of_logits(logits_of(network(batch.images)).float(), batch.targets)

    def of_logits(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        weights = None
        if self._class_weights is not None:
            weights = targets @ self._class_weights if targets.ndim == 2 else self._class_weights[targets]
        if not self._bce and weights is None:
            return F.cross_entropy(logits, targets, label_smoothing=self._smoothing)
        if not self._bce and weights is not None:
            return (
                F.cross_entropy(logits, targets, label_smoothing=self._smoothing, reduction="none") * weights
            ).mean()
        shares = targets if targets.ndim == 2 else torch.zeros_like(logits).scatter_(1, targets[:, None], 1.0)
        smoothed = shares * (1 - self._smoothing) + self._smoothing / logits.shape[1]
        weights = None if weights is None else weights[:, None]
        # Summed over the classes, so that the rates of cross-entropy carry over.
        return F.binary_cross_entropy_with_logits(logits, smoothed, weights, reduction="sum") / len(logits)


def class_weights_for(recipe: Recipe, labels: np.ndarray, classes: int) -> torch.Tensor | None:
    """Return each class's weight in the loss. "balanced" gives all classes the same total, and images a mean of 1."""
    if recipe.class_weights == "none":
        return None
    if recipe.class_weights == "balanced":
        counts = np.bincount(labels, minlength=classes)
        return torch.from_numpy(len(labels) / np.count_nonzero(counts) / np.maximum(counts, 1)).float()
    if len(recipe.class_weights) != classes:
        raise UserError(
            f"class_weights has {len(recipe.class_weights)} numbers, and the run has {classes} classes. "
            'Give one for each class, in label order, or "balanced".'
        )
    return torch.tensor(recipe.class_weights)


def split_terms(result: object) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Check what an objective returned, and separate the loss from the terms that are only logged."""
    terms: dict[str, Any] = dict(result) if isinstance(result, Mapping) else {"loss": result}
    for name, value in ({"loss": None} | terms).items():
        if not (torch.is_tensor(value) and value.ndim == 0):
            found = f"has the shape {list(value.shape)}" if torch.is_tensor(value) else f"is {value!r:.40}"
            raise UserError(
                f"The objective's {name!r} {found}. Return the mean over the batch as a tensor with no dimensions, "
                'or a dict of such tensors that has the key "loss".'
            )
        if name in _RESERVED_NAMES or not isinstance(name, str):
            raise UserError(f"The objective cannot log a term named {name!r}. Give it another name.")
    loss = terms.pop("loss")
    if not loss.requires_grad:
        raise UserError("The objective's loss does not depend on the network's weights. Do not detach it.")
    return loss, terms
