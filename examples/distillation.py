"""Distil a finished run into a new network: python examples/distillation.py DATA RECIPE TEACHER_RUN OUT"""

import sys

import torch.nn.functional as F
from torch import nn

import fastimagenet as fi


class Distillation(nn.Module):
    """An objective that is a module is moved to the device, cast to the recipe's precision and kept in eval mode."""

    def __init__(self, teacher: nn.Module, temperature: float = 2.0) -> None:
        super().__init__()
        self.teacher, self.temperature = teacher.requires_grad_(False), temperature

    def forward(self, network: nn.Module, batch: fi.TrainingBatch) -> dict:
        logits = network(batch.images).float()
        taught = F.softmax(self.teacher(batch.images).float() / self.temperature, dim=1)
        divergence = F.kl_div(F.log_softmax(logits / self.temperature, dim=1), taught, reduction="batchmean")
        label_loss = F.cross_entropy(logits, batch.targets)
        return {"loss": label_loss + self.temperature**2 * divergence, "divergence": divergence}


def main(data: str, recipe: str, teacher_run: str, out: str) -> None:
    # The teacher is taken to have the student's network, classes and normalisation.
    teacher = fi.load_model(teacher_run, arch=fi.Recipe.load(recipe).arch)
    result = fi.train(data, recipe, out, objective=Distillation(teacher))
    print(f"{result.top1:.1f}% top-1")


if __name__ == "__main__":
    main(*sys.argv[1:])
