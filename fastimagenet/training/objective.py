"""What training minimises. An objective runs the network on an augmented batch, and returns the loss."""

import inspect
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.data.store.reader import Store
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError, some_of
from fastimagenet.models.layers import logits_of
from fastimagenet.models.matching import outputs_by_class, require_same_appearance
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.models.trained import Trained, as_classifier, load_trained
from fastimagenet.models.weight_files import Description
from fastimagenet.recipe import Recipe
from fastimagenet.training.mixing import Mixing, as_shares
from fastimagenet.user_code import load, load_callable, require_signature

LOSS_LIBRARIES = ("torch.nn", "timm.loss")
# Enough to catch a transform that is applied to only some batches.
CLAMPING_TRIES = 16
# More than a filter's ringing or added noise gives, and less than normalising does.
PIXEL_OVERSHOOT = 0.9
# The keys that metrics.jsonl already has, and that an objective's terms would overwrite.
_RESERVED_NAMES = {
    *("kind", "epoch", "step", "hours", "phase", "size", "images_seen", "lr", "images_per_second", "seconds"),
    *("eta_seconds", "gradient_norm", "loss_scale", "skipped_so_far"),
}

log = logging.getLogger(__name__)


class TrainingBatch(NamedTuple):
    """What an objective is given. Everything is a tensor on the device, so that a CUDA graph sees it change.

    Attributes:
        images: N x 3 x H x W, normalised, in the recipe's precision.
        targets: The labels or, after mixup or cutmix, each class's share of each image (N x classes).
        labels: Each image's own label, whatever it was mixed with. From a multi-label store it is N x classes, in
            float32, with 1 for each class that the image has, and `targets` always has that shape too.
        indices: Each image's position among the store's training images.
        epoch, step: The epoch, and the step of the whole run, both counted from 0.
    """

    images: torch.Tensor
    targets: torch.Tensor
    labels: torch.Tensor
    indices: torch.Tensor
    epoch: torch.Tensor
    step: torch.Tensor


# Returns the mean loss over the batch, or a dict of "loss" and other terms to log.
Objective = Callable[[nn.Module, TrainingBatch], torch.Tensor | Mapping[str, torch.Tensor]]
# From (images, labels) to images, or to (images, targets).
Augment = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | tuple[torch.Tensor, torch.Tensor]]


class RecipeLoss:
    """The built-in objective, which the recipe's `loss`, `bce_*`, `label_smoothing` and `class_weights` describe."""

    def __init__(self, recipe: Recipe, class_weights: torch.Tensor | None = None) -> None:
        self._bce = recipe.loss == "bce"
        self._smoothing = recipe.label_smoothing
        self._threshold = recipe.bce_threshold
        self._sums_classes = recipe.bce_reduction == "sum"
        self._class_weights = class_weights

    def __call__(self, network: nn.Module, batch: TrainingBatch) -> torch.Tensor:
        return self.of_logits(logits_of(network(batch.images)).float(), batch.targets)

    def of_logits(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        weights = None
        if self._class_weights is not None:
            weights = targets @ self._class_weights if targets.ndim == 2 else self._class_weights[targets]
        if not self._bce:
            loss = partial(F.cross_entropy, logits, targets, label_smoothing=self._smoothing)
            return loss() if weights is None else (loss(reduction="none") * weights).mean()
        shares = targets if targets.ndim == 2 else as_shares(targets, logits.shape[1])
        smoothed = shares * (1 - self._smoothing) + self._smoothing / logits.shape[1]
        if self._threshold is not None:
            smoothed = (smoothed > self._threshold).to(smoothed.dtype)
        weights = None if weights is None else weights[:, None]
        return self._reduced(F.binary_cross_entropy_with_logits(logits, smoothed, weights, reduction="sum"), logits)

    def divergence(self, logits: torch.Tensor, taught: torch.Tensor) -> torch.Tensor:
        """Return the KL divergence of the probabilities that `logits` give from those of a teacher's."""
        return F.kl_div(F.log_softmax(logits, 1), F.log_softmax(taught, 1), reduction="batchmean", log_target=True)

    def _reduced(self, total: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return total / (len(logits) if self._sums_classes else logits.numel())


class MultiLabelLoss(RecipeLoss):
    """The built-in objective on a multi-label store: BCE for each class, whatever the recipe's `loss` is."""

    def __init__(self, recipe: Recipe, frequencies: torch.Tensor, class_weights: torch.Tensor | None = None) -> None:
        super().__init__(recipe, class_weights)
        self._frequencies = frequencies

    def of_logits(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self._smoothing:
            # Towards one half, as in timm, the many classes that an image lacks would outweigh the few that it has.
            targets = torch.lerp(targets, self._frequencies, self._smoothing)
        if self._threshold is not None:
            targets = (targets > self._threshold).to(targets.dtype)
        total = F.binary_cross_entropy_with_logits(logits, targets, self._class_weights, reduction="sum")
        return self._reduced(total, logits)

    def divergence(self, logits: torch.Tensor, taught: torch.Tensor) -> torch.Tensor:
        """Each class is a choice between yes and no, and the divergence is the cross-entropy less the entropy."""
        against_teacher = partial(F.binary_cross_entropy_with_logits, target=taught.sigmoid(), reduction="none")
        return self._reduced((against_teacher(logits) - against_teacher(taught)).sum(), logits)


def class_frequencies(store: Store) -> torch.Tensor | None:
    """Return the share of a multi-label store's training images that has each class. It is never quite 0 or 1."""
    if not store.multi_label:
        return None
    sets = store.class_sets("train")
    return torch.from_numpy((sets.counts() + 0.5) / (len(sets) + 1)).float()


def objective_for(
    recipe: Recipe, store: Store, student: Preprocessing, world: World, resumed: Description | None = None
) -> Objective:
    """Return the user's objective, distillation, or the recipe's plain loss."""
    if recipe.objective:
        if recipe.objective.startswith(LOSS_LIBRARIES):
            raise UserError(
                f"{recipe.objective} is a loss of (outputs, targets), and an objective takes (network, batch). Wrap "
                "it: def objective(network, batch): return loss(network(batch.images).float(), batch.targets)"
            )
        return users_objective(recipe.objective, recipe.objective_options)
    weights = class_weights_for(recipe, store.class_sets("train").labels, len(store.classes))
    weights = None if weights is None else weights.to(world.device)
    if (frequencies := class_frequencies(store)) is None:
        if recipe.loss == "bce":
            _check_threshold(recipe, 1 / len(store.classes), 1 / len(store.classes))
        label_loss = RecipeLoss(recipe, weights)
    else:
        _check_threshold(recipe, frequencies.min().item(), frequencies.max().item())
        label_loss = MultiLabelLoss(recipe, frequencies.to(world.device), weights)
    if not recipe.teacher:
        return label_loss
    distillation = Distillation(recipe, label_loss, store.classes, student, resumed)
    require_same_appearance(distillation.description, store, "train")
    return distillation


def users_objective(reference: str, options: dict[str, Any]) -> Objective:
    """A class gets `options` when it is made, and a function with each call."""
    if not options:
        return load_callable("objective", reference, "network", "batch")
    code = objective_taking(reference, options)
    objective: Any = code(**options) if inspect.isclass(code) else partial(code, **options)
    require_signature("objective", reference, getattr(objective, "forward", objective), "network", "batch")
    return objective


def objective_taking(reference: str, options: dict[str, Any]) -> Any:
    """Return the function or class, without calling it, or say which of `options` it does not take."""
    code = load("objective", reference)
    if isinstance(code, nn.Module):
        raise UserError(f"objective {reference!r} is already built. Name its class, or leave objective_options out.")
    given = () if inspect.isclass(code) else ("network", "batch")
    signature = inspect.signature(code)
    try:
        signature.bind_partial(*given, **options)  # so that a misspelt name is blamed before the one that is missing
        signature.bind(*given, **options)
    except TypeError as error:
        takes = some_of(list(signature.parameters)[len(given) :], 20) or "none"
        raise UserError(
            f"objective_options do not fit objective {reference!r}: {error}. Give the keyword arguments that it "
            f"takes: {takes}."
        ) from None
    return code


def _check_threshold(recipe: Recipe, rarest: float, commonest: float) -> None:
    """`rarest` and `commonest` are the least and the greatest value that smoothing moves a class's targets towards."""
    wrong = recipe.label_smoothing * commonest
    right = 1 - recipe.label_smoothing * (1 - rarest)
    if recipe.bce_threshold is not None and not wrong <= recipe.bce_threshold < right:
        raise UserError(
            f"bce_threshold = {recipe.bce_threshold:g} gives images the same target with and without a class, so "
            "nothing would be learnt. "
            f"With this label_smoothing, put it between {wrong:.3g} and {right:.3g}."
        )


def class_weights_for(recipe: Recipe, labels: np.ndarray, classes: int) -> torch.Tensor | None:
    """Return each class's weight in the loss. "balanced" gives all classes the same total, and `labels` a mean of 1."""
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


class BatchAugmentation:
    """This runs outside the step's CUDA graph, so it may draw random numbers on the CPU."""

    def __init__(self, recipe: Recipe, classes: int, preprocessing: Preprocessing | None = None) -> None:
        """`preprocessing` has the mean and deviation by which the batches are normalised."""
        self._recipe = recipe
        self._classes = classes
        self._preprocessing = preprocessing or Preprocessing()
        self._conversions: torch.Tensor | None = None
        self._augment: Augment | None = None
        if recipe.augment:
            self._augment = load_callable("augment", recipe.augment, "images", "labels")
        self._mixing = Mixing(recipe, classes) if recipe.mixup or recipe.cutmix else None

    def __call__(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the images and their targets: the labels or, where they can be mixed, each class's share."""
        images = batch.images
        targets = batch.labels
        if self._augment:
            images, targets = self._by_user(batch)
            if self._recipe.augment_pixels:
                images = torch.addcmul(*self._shift_and_scale(images.device, to_pixels=False), images)
            images = images.to(batch.images.dtype)
        if self._mixing:
            images, targets = self._mixing(images, targets, batch.place.epoch if batch.place else 0)
        return images.contiguous(memory_format=torch.channels_last), targets

    def warn_if_clamping(self, noise: Batch) -> None:
        """Warn where `augment` takes normalised images for pixels from 0 to 1, or normalises such pixels itself."""
        for _ in range(CLAMPING_TRIES):
            images, _ = self._by_user(Batch(noise.images.clone(), noise.labels.clone(), noise.indices))
            low, high = images.flatten(1).aminmax(dim=1)
            if self._recipe.augment_pixels:
                suspect = (low < -PIXEL_OVERSHOOT) | (high > 1 + PIXEL_OVERSHOOT)
                fault = "returns pixels far outside 0 to 1, which are then normalised. Take any Normalize out of it."
            else:
                suspect = (low >= 0) & (low < high) & (high <= 1)
                fault = (
                    "cuts the normalised images down to the range 0 to 1, so they no longer look like the validation "
                    "images. To give it plain pixels, set augment_pixels = true."
                )
            if suspect.any():
                log.warning("augment %r %s", self._recipe.augment, fault)
                return

    def _by_user(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        assert self._augment
        images = batch.images
        if self._recipe.augment_pixels:
            # Rounding leaves black and white a little out of range.
            images = torch.addcmul(*self._shift_and_scale(images.device, to_pixels=True), images).clamp_(0, 1)
        return self._checked(self._augment(images, batch.labels), batch)

    def _shift_and_scale(self, device: torch.device, *, to_pixels: bool) -> tuple[torch.Tensor, torch.Tensor]:
        if self._conversions is None:  # sent once, since the host waits for the copy
            mean, std = torch.tensor([self._preprocessing.mean, self._preprocessing.std])[..., None, None]
            self._conversions = torch.stack([mean, std, -mean / std, 1 / std]).to(device)
        shift, scale = self._conversions[:2] if to_pixels else self._conversions[2:]
        return shift, scale

    def _checked(self, result: object, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """A graph needs every batch in one shape, so targets that the user returns always become shares."""
        images, *rest = result if isinstance(result, tuple | list) and len(result) == 2 else [result]
        count = len(batch.labels)
        if not (torch.is_tensor(images) and images.shape == batch.images.shape):
            raise self._misfit(images, f"images of the shape that it was given, {list(batch.images.shape)}")
        if self._recipe.augment_pixels and not images.is_floating_point():
            raise UserError(
                f"augment {self._recipe.augment!r} returned {images.dtype}. It must return floats from 0 to 1."
            )
        if not rest:
            return images, batch.labels
        targets = rest[0]
        if torch.is_tensor(targets) and targets.shape == (count,) and targets.dtype == torch.int64:
            targets = as_shares(targets, self._classes)
        if not (torch.is_tensor(targets) and targets.shape == (count, self._classes)):
            raise self._misfit(targets, f"targets that are {count} labels, or shares of shape {[count, self._classes]}")
        return images, targets.float()

    def _misfit(self, value: object, wanted: str) -> UserError:
        found = f"a tensor of shape {list(value.shape)}" if torch.is_tensor(value) else f"a {type(value).__name__}"
        return UserError(f"augment {self._recipe.augment!r} returned {found}. It must return {wanted}.")


class Distillation(nn.Module):
    """Mixes the recipe's loss with the divergence from a teacher (Hinton, Vinyals and Dean, 2015).

    The teacher sees the same augmented images, at its own size.
    """

    outputs: torch.Tensor
    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(
        self,
        recipe: Recipe,
        label_loss: RecipeLoss,
        classes: list[str],
        student: Preprocessing,
        resumed: Description | None = None,
    ) -> None:
        super().__init__()
        load_teacher = partial(load_trained, recipe.teacher, recipe.teacher_arch or None)
        resizes = recipe.teacher_resize and not (resumed and resumed.teacher_size is None)
        if resizes and (teacher := load_teacher()).has_own_size:
            self.teacher_size: int | None = teacher.size
        else:
            size, *_ = sizes = sorted({size for phase in recipe.phases for size in phase.sizes()})
            teacher = load_teacher(size, rect=len(sizes) > 1)
            self.teacher_size = None
        teacher = as_classifier(teacher, recipe.teacher)
        if isinstance(label_loss, MultiLabelLoss) and not teacher.is_multi_label:
            raise UserError(
                f"The store is multi-label, and the teacher {recipe.teacher} chooses one class for each image. "
                "Fine-tune it on a multi-label store first, with the recipe key pretrained, and distil from that run."
            )
        self.description = teacher.description
        self._filter = teacher.preprocessing.interpolation
        self.teacher = teacher.network.requires_grad_(False)
        self.label_loss = label_loss
        self.weight = recipe.distill_weight
        self.temperature = recipe.distill_temperature
        self.register_buffer("outputs", _outputs_for(classes, teacher))
        # From the student's normalisation to the teacher's.
        ours, theirs = (
            torch.tensor([each.mean, each.std])[..., None, None] for each in (student, teacher.preprocessing)
        )
        self.register_buffer("scale", ours[1] / theirs[1])
        self.register_buffer("shift", (ours[0] - theirs[0]) / theirs[1])

    def forward(self, network: nn.Module, batch: TrainingBatch) -> dict[str, torch.Tensor]:
        images = torch.addcmul(self.shift, batch.images, self.scale)
        if self.teacher_size not in (None, images.shape[-1]):
            # A CPU antialiases only in fp32.
            images = F.interpolate(images.float(), self.teacher_size, mode=self._filter, antialias=True).to(
                images.dtype
            )
        taught = logits_of(self.teacher(images)).float()[:, self.outputs]
        logits = logits_of(network(batch.images)).float()
        # The square keeps the gradient's size the same at any temperature.
        divergence = self.label_loss.divergence(logits / self.temperature, taught / self.temperature)
        divergence = divergence * self.temperature**2
        label_loss = self.label_loss.of_logits(logits, batch.targets)
        loss = torch.lerp(label_loss, divergence, self.weight)
        return {"loss": loss, "label_loss": label_loss, "distillation_loss": divergence}


def _outputs_for(classes: list[str], teacher: Trained) -> torch.Tensor:
    """Return the teacher's output for each of the student's classes."""
    try:
        output_of = outputs_by_class(classes, classes, teacher)
    except UserError:
        unknown = [name for name in classes if name not in (teacher.classes or ())]
        raise UserError(
            f"The teacher has {teacher.outputs} classes, and does not name {some_of(unknown, 3)}. "
            "Choose a teacher that was trained on all of this run's classes."
        ) from None
    return torch.tensor([output_of[name] for name in classes])
