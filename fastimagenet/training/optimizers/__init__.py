"""Updating the master weights. Except for apex's, the built-in optimizers skip a step without making the host wait."""

from fastimagenet.distributed.world import World
from fastimagenet.recipe import Recipe
from fastimagenet.training.optimizers.adamw import AdamW
from fastimagenet.training.optimizers.base import Optimizer, Scalars
from fastimagenet.training.optimizers.external import External
from fastimagenet.training.optimizers.master_weights import MasterWeights
from fastimagenet.training.optimizers.muon import Muon
from fastimagenet.training.optimizers.sgd import ApexSgd, Lars, Sgd

OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": Sgd, "apex-sgd": ApexSgd, "adamw": AdamW, "lars": Lars, "muon": Muon}


def build_optimizer(weights: MasterWeights, recipe: Recipe, scalars: Scalars, world: World, seed: int) -> Optimizer:
    if recipe.optimizer in OPTIMIZERS:
        return OPTIMIZERS[recipe.optimizer](weights, recipe, scalars, world)
    return External(weights, recipe, scalars, world, seed)
