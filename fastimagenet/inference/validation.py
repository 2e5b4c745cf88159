"""Accuracy over a validation set, counted in integers so that it is exact on any number of processes."""

import logging
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fastimagenet.data.loader.plans import ValidationPlanner
from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.codecs import FULL_CHROMA_QUALITY
from fastimagenet.distributed.world import World
from fastimagenet.models.layers import logits_of

# Losses are added up as integers, in units this small, so that their order does not matter.
LOSS_UNIT = 2.0**-24

log = logging.getLogger(__name__)


class Score(NamedTuple):
    """How a network did on the validation images. Callbacks get one after each validation.

    Attributes:
        images: How many images were scored. Each counts once, on any number of processes.
        top1: The percentage of them whose label was the network's first choice.
        top5: The percentage whose label was among its first five choices.
        not_finite: How many images gave NaN or infinite outputs. They count as wrong, and `loss` leaves them out.
        flip_averaged: Whether each image's outputs were averaged with its mirror image's.
        loss: The mean cross-entropy, without label smoothing.
        per_class: The top-1 accuracy in percent by class name, for the classes that have validation images.
    """

    images: int
    top1: float
    top5: float
    not_finite: int
    flip_averaged: bool
    loss: float
    per_class: dict[str, float]

    @property
    def mean_per_class(self) -> float:
        """The mean of `per_class`, in which a rare class counts as much as a common one."""
        return statistics.fmean(self.per_class.values())


class MultiLabelScore(NamedTuple):
    """How a network did on the validation images of a multi-label store. Callbacks get it in place of a `Score`.

    Attributes:
        images: How many images were scored. Each counts once, on any number of processes.
        mean_ap: The mean average precision in percent: the mean of `per_class`, in which every class counts alike.
        f1: The micro-averaged F1 in percent, over all pairs of an image and a class. The network gives an image the
            classes whose probability is above 0.5.
        not_finite: How many images gave NaN or infinite outputs. They get no class and rank last in each, and `loss`
            leaves them out.
        flip_averaged: Whether each image's outputs were averaged with its mirror image's.
        loss: The binary cross-entropy, summed over the classes and averaged over the images, without label smoothing.
        per_class: The average precision in percent by class name, for the classes that have validation images. It is
            not interpolated, and images with equal outputs share one threshold, as in scikit-learn.
        macro_f1: The mean of those classes' own F1, in percent.
    """

    images: int
    mean_ap: float
    f1: float
    not_finite: int
    flip_averaged: bool
    loss: float
    per_class: dict[str, float]
    macro_f1: float


AnyScore = Score | MultiLabelScore


def validate(
    network: nn.Module,
    planner: ValidationPlanner,
    take: Callable[[int], Batch],
    world: World,
    stop_asked: Callable[[], bool] = lambda: False,
    *,
    flip_average: bool = False,
    watch: Callable[[torch.Tensor], None] | None = None,
) -> Score | None:
    """Score this rank's batches of `planner`, which `take` gives by number, and add up over all ranks.

    None, on every rank, if any of them was asked to stop. `watch` is given each batch's logits.
    """
    store = planner.images.store
    # One column for each of the network's outputs that is some image's label.
    totals = torch.zeros(5, int(planner.images.labels.max()) + 1, dtype=torch.int64, device=world.device)
    with evaluating(network, planner):
        for number in range(len(planner.batches)):
            if stop_asked():
                break
            batch = take(number)
            logits = logits_for(network, batch.images, flip_average)
            totals.index_add_(1, batch.labels, _figures_by_image(logits, batch.labels))
            if watch:
                watch(logits)
    *flat, stopping = world.sum_(torch.cat([totals.flatten(), totals.new_tensor([stop_asked()])])).tolist()
    if stopping:
        return None
    by_class = np.array(flat).reshape(totals.shape)
    seen, top1, top5, not_finite, loss = by_class.sum(1).tolist()
    if seen != len(planner.images):
        raise RuntimeError(f"Validation saw {seen} images of {len(planner.images)}.")
    # `evaluate` may have mapped the store's labels to other outputs.
    outputs, examples = np.unique(planner.images.labels, return_index=True)
    names = (store.classes[label] for label in store.labels(planner.images.split)[examples])
    per_class = dict(zip(names, (100 * by_class[1, outputs] / by_class[0, outputs]).tolist(), strict=True))
    mean_loss = loss * LOSS_UNIT / max(seen - not_finite, 1)
    return Score(seen, 100 * top1 / seen, 100 * top5 / seen, not_finite, flip_average, mean_loss, per_class)


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """Afterwards each layer is in the mode that it had, so that a frozen one stays frozen."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def tuning_if(shape_recurs: bool) -> Iterator[None]:
    """Tuning convolutions pays for a shape that recurs, and not for dozens of rectangles."""
    tuning = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = tuning and shape_recurs
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = tuning


@contextmanager
def evaluating(network: nn.Module, planner: ValidationPlanner) -> Iterator[None]:
    with tuning_if(len({batch.shape for batch in planner.all_batches}) == 1), eval_mode(network):
        yield


def logits_for(network: nn.Module, images: torch.Tensor, flip_average: bool) -> torch.Tensor:
    logits = logits_of(network(images)).float()
    return (logits + logits_of(network(images.flip(3))).float()) / 2 if flip_average else logits


def best_five(logits: torch.Tensor) -> torch.Tensor:
    return logits.topk(min(5, logits.shape[1])).indices


def _figures_by_image(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return rows of integers: ones, whether top-1 and top-5 are right, whether an output is not finite, the loss."""
    finite = logits.isfinite().all(1)
    hits = (best_five(logits) == labels[:, None]) & finite[:, None]
    losses = F.cross_entropy(logits, labels, reduction="none").clamp(max=1e5).masked_fill(~finite, 0) / LOSS_UNIT
    return torch.cat([torch.stack([torch.ones_like(finite), hits[:, 0], hits.any(1), ~finite]), losses.long()[None]])


def warn_if_lossy(images: StoredImages) -> None:
    """Warn of validation JPEGs that prep encoded coarsely."""
    codec = images.store.manifest.splits[images.split].columns[str(images.size)].codec
    if not (codec and codec.quality and codec.quality < FULL_CHROMA_QUALITY):
        return
    # An image that needed no shrinking kept its bytes, and so its checksum.
    sample = range(0, len(images), len(images) // 16 + 1)
    if [entry.crc for entry in images.store.catalog(images.split, sample)] != list(images.column.index["crc"][sample]):
        log.warning(
            "The validation images of size %s are stored as %s, which can lower top-1 by a point or more. For an "
            "accuracy to publish, evaluate at the size full, or on a store that is packed anew.",
            images.size,
            codec,
        )
