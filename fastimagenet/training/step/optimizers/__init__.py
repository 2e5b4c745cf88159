"""The update of the master weights. None of these makes the host wait to learn whether a step is skipped, bar apex."""

from fastimagenet.schedule import Recipe
from fastimagenet.training.step.master_weights import MasterWeights
from fastimagenet.training.step.optimizers.adamw import AdamW
from fastimagenet.training.step.optimizers.apex import ApexSgd
from fastimagenet.training.step.optimizers.base import Optimizer
from fastimagenet.training.step.optimizers.lars import Lars
from fastimagenet.training.step.optimizers.muon import Muon
from fastimagenet.training.step.optimizers.sgd import CompiledSgd, FusedSgd

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": FusedSgd,
    "apex-sgd": ApexSgd,
    "adamw": AdamW,
    "lars": Lars,
    "muon": Muon,
}


def make_optimizer(weights: MasterWeights, recipe: Recipe, *, compiled: bool) -> Optimizer:
    kind = CompiledSgd if compiled and recipe.optimizer == "sgd" else OPTIMIZERS[recipe.optimizer]
    return kind(weights, recipe)
