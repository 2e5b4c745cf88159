"""The update of the master weights. None of these makes the host wait to learn whether a step is skipped, bar apex."""

from fastimagenet.training.step.optimizers.adamw import AdamW
from fastimagenet.training.step.optimizers.apex import ApexSgd
from fastimagenet.training.step.optimizers.base import Optimizer
from fastimagenet.training.step.optimizers.lars import Lars
from fastimagenet.training.step.optimizers.muon import Muon
from fastimagenet.training.step.optimizers.sgd import Sgd

OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": Sgd, "apex-sgd": ApexSgd, "adamw": AdamW, "lars": Lars, "muon": Muon}
