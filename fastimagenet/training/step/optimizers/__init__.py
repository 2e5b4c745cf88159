"""Updating the master weights. Except for apex's, the built-in optimizers skip a step without making the host wait."""

from fastimagenet.distributed.world import World
from fastimagenet.schedule import Recipe
from fastimagenet.training.step.master_weights import MasterWeights
from fastimagenet.training.step.optimizers.adamw import AdamW
from fastimagenet.training.step.optimizers.apex import ApexSgd
from fastimagenet.training.step.optimizers.base import Optimizer
from fastimagenet.training.step.optimizers.external import External
from fastimagenet.training.step.optimizers.lars import Lars
from fastimagenet.training.step.optimizers.muon import Muon
from fastimagenet.training.step.optimizers.sgd import Sgd
from fastimagenet.training.step.scalars import Scalars

OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": Sgd, "apex-sgd": ApexSgd, "adamw": AdamW, "lars": Lars, "muon": Muon}


def build_optimizer(weights: MasterWeights, recipe: Recipe, scalars: Scalars, world: World, seed: int) -> Optimizer:
    if recipe.optimizer in OPTIMIZERS:
        return OPTIMIZERS[recipe.optimizer](weights, recipe, scalars, world)
    return External(weights, recipe, scalars, world, seed)
