"""Knowledge distillation (Hinton, Vinyals and Dean, 2015), written as any user's objective would be."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from fastimagenet.errors import UserError, some_of
from fastimagenet.models.layers import logits_of
from fastimagenet.models.matching import outputs_by_class
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.models.trained import Trained, as_classifier, load_trained
from fastimagenet.models.weight_files import Description
from fastimagenet.recipe import Recipe
from fastimagenet.training.objective import RecipeLoss, TrainingBatch


class Distillation(nn.Module):
    """Mixes the recipe's loss with the divergence from a teacher, which sees the same augmented images at its size."""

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
        load = partial(load_trained, recipe.teacher, recipe.teacher_arch or None)
        resizes = recipe.teacher_resize and not (resumed and resumed.teacher_size is None)
        if resizes and (teacher := load()).has_own_size:
            self.teacher_size: int | None = teacher.size
        else:
            size, *_ = sizes = sorted({size for phase in recipe.phases for size in phase.sizes()})
            teacher = load(size, rect=len(sizes) > 1)
            self.teacher_size = None
        teacher = as_classifier(teacher, recipe.teacher)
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
        student, teacher = (F.log_softmax(each / self.temperature, 1) for each in (logits, taught))
        # The square keeps the gradient's size the same at any temperature.
        divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True) * self.temperature**2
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
