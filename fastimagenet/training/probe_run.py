"""The run that `probe --out` writes: the network that fine-tuning would start from, with the fitted head in it."""

import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fastimagenet.data.loader.plans import ValidationPlanner
from fastimagenet.data.store.format import Size
from fastimagenet.errors import UserError
from fastimagenet.inference.classifiers import LinearProbe
from fastimagenet.inference.features import agree
from fastimagenet.inference.setup import InferenceSetup
from fastimagenet.inference.validation import Score, eval_mode, logits_for
from fastimagenet.models.counting import count_network
from fastimagenet.models.fine_tuning import ALL_BUT_HEAD, head_layer, head_names
from fastimagenet.models.layers import PRECISIONS, cast_network
from fastimagenet.models.weight_files import write_tensors
from fastimagenet.options import Options
from fastimagenet.recipe import Recipe
from fastimagenet.runs.metrics import TABLE_ROW, Record, Row
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.checkpoint import snapshot
from fastimagenet.training.context import OpenRun
from fastimagenet.training.provenance import describe_start

log = logging.getLogger(__name__)


def recipe_for_probe(
    weights: str, setup: InferenceSetup, dtype: torch.dtype, source: Size, val_source: Size, ranks: int
) -> Recipe:
    """Return the nearest that a recipe comes to a probe: one epoch, in which L-BFGS trains only the head."""
    trained = setup.trained
    phase = {"size": trained.size, "source": source, "val_source": val_source, "rect_val": setup.rect}
    return Recipe(
        arch=trained.arch,
        pretrained=weights,
        blurpool=trained.blurpool,
        freeze=ALL_BUT_HEAD,
        optimizer="torch:LBFGS",
        ranks=ranks,
        precision=PRECISIONS[dtype],
        flip="none",
        flip_average=setup.flip_average,
        phases=[phase | {"epochs": 1, "batch": setup.batch, "lr": 1.0, "min_scale": 1.0}],
        **setup.preprocessing.model_dump(include={"crop_pct", "interpolation", "resize_mode", "mean", "std"}),
    )


class ProbeRun:
    """Holds the folder `out` until `held` closes, and refuses one that has another run. Every rank makes each call."""

    def __init__(
        self, data: str, recipe: Recipe, out: str, setup: InferenceSetup, started: float, held: ExitStack
    ) -> None:
        options = Options.checked({"device": setup.device.type, "workers": setup.workers, "started": started})
        self._setup = setup
        self._context = context = OpenRun(data, recipe, options, out, None, ["SCHEDULE"], held)
        context.world.synchronize()  # the run has a stream of its own
        self._network = cast_network(context.model.network, setup.device, torch.float32)
        self._gain = 1.0

    @torch.no_grad()
    def try_head(self, images: torch.Tensor, features: torch.Tensor) -> None:
        """Refuse, before the work, a network whose outputs no head can make a linear function of these `features`."""
        classes = len(self._context.classes)
        draws = torch.randn(classes, features.shape[1] + 1, generator=torch.Generator().manual_seed(0)).to(features)
        weight = draws[:, :-1]
        bias = draws[:, -1] * features.norm(dim=1).mean() / 4
        if self._place(weight, bias):
            self._lift([images])
            wanted = _centred(F.linear(features, weight, bias))
            found = _centred(self._logits(images))
            # A network that averages two heads halves the one that is used.
            self._gain = ((found * wanted).sum() / wanted.square().sum()).item() if classes > 1 else 1.0
            if self._gain > 0 and agree(found, self._gain * wanted, self._setup.normalisation.dtype):
                return
        raise UserError(
            f"{self._context.recipe.arch} does not end in one linear layer, with a bias, on the features of these "
            "weights, so it cannot hold the classifier. Leave out --out, or train its head with --set "
            f"freeze={ALL_BUT_HEAD}."
        )

    def save(self, linear: LinearProbe, score: Score, validation: ValidationPlanner) -> None:
        context = self._context
        if context.saved.finished:
            log.info("%s already holds this probe, and stays as it is.", context.out)
            return
        self._place(linear.weight / self._gain, linear.bias / self._gain)
        if isinstance(self._head(), nn.Conv2d):
            with self._setup.prefetching(validation.images, map(validation.plan, validation.batches)) as batches:
                self._lift(batches.take().images for _ in validation.batches)
        weights = snapshot(self._network.state_dict())
        description = context.describe_weights(context.recipe.phases[0])
        context.saved.info.starts = [context.world.from_rank(0, self._describe_start())]
        context.checkpointer.save_info(context.saved.info)
        if folder := context.checkpointer.folder:
            self._write_results(folder, score, linear.c)
            write_tensors(folder.best_path, weights, description)
        context.checkpointer.save_final(description, weights)
        log.info("The classifier is in %s/model.safetensors.", context.out)

    def _describe_start(self) -> dict[str, Any]:
        context = self._context
        setup = self._setup
        path = {"captured": False}
        start = describe_start(context.world, context.options, setup.normalisation.dtype, context.renderer, path)
        return start | {
            "epoch": 0,
            "network": count_network(self._network, setup.trained.size, torch.float32, setup.device),
        }

    def _write_results(self, folder: RunFolder, score: Score, c: float) -> None:
        seconds = time.monotonic() - self._context.started
        row = Row(0, seconds / 3600, score.top1, score.top5)
        record: Record = {"kind": "epoch", "epoch": 0, "step": 1, "hours": row.hours, "seconds": {"compute": seconds}}
        record |= {"phase": 1, "size": self._setup.trained.size, "batch": self._setup.batch}
        record |= {"images_seen": self._context.store.split("train").images, "linear_c": c}
        record |= {"top1": score.top1, "top5": score.top5, "val_loss": score.loss}
        folder.write_metrics([record | {"mean_per_class": score.mean_per_class, TABLE_ROW: str(row)}])
        folder.write_table([row], self._setup.flip_average)

    def _head(self) -> nn.Module | None:
        return head_layer(self._network, len(self._context.classes))

    def _logits(self, images: torch.Tensor) -> torch.Tensor:
        with eval_mode(self._network):
            return logits_for(self._network, images.float(), self._setup.flip_average)

    @torch.no_grad()
    def _place(self, weight: torch.Tensor, bias: torch.Tensor) -> bool:
        """Put a classifier into the head, if it fits. DINOv2's has more inputs after the features, which get zeros."""
        head = self._head()
        if not isinstance(head, nn.Linear | nn.Conv2d) or head.bias is None or head.weight.shape[1] < weight.shape[1]:
            return False
        state = self._network.state_dict()
        for name in head_names(self._network, len(bias)):
            if state[name].shape[:1] == bias.shape:  # a second head's too
                state[name].zero_()
        head.weight[:, : weight.shape[1]] = weight.view(*weight.shape, *[1] * (head.weight.ndim - 2))
        head.bias.copy_(bias)
        return True

    @torch.no_grad()
    def _lift(self, batches: Iterable[torch.Tensor]) -> None:
        """SqueezeNet has a ReLU between its head and its pooling. Raising all scores alike keeps them clear of that."""
        head = self._head()
        if not isinstance(head, nn.Conv2d) or head.bias is None:
            return
        lowest = [head.bias.new_zeros(())]
        with head.register_forward_hook(lambda _, __, scores: lowest.append(scores.min())):
            for images in batches:
                self._logits(images)
        head.bias -= 2 * torch.stack(lowest).min()


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """A softmax ignores what all classes share."""
    return logits - logits.mean(1, keepdim=True)
