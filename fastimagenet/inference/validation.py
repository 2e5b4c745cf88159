"""Scores over a validation set, counted in integers so that it is exact on any number of processes."""

import logging
import math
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
from fastimagenet.data.store.class_sets import ClassSets
from fastimagenet.data.store.codecs import FULL_CHROMA_QUALITY
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError
from fastimagenet.inference.average_precision import figures_by_class
from fastimagenet.models.layers import logits_of
from fastimagenet.runs.metrics import measures_for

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
) -> AnyScore | None:
    """Score this rank's batches of `planner`, which `take` gives by number, and add up over all ranks.

    None, on every rank, if any of them was asked to stop. `watch` is given each batch's logits. On a multi-label store
    the network's outputs have to be the store's classes, in their order.
    """
    tally = (_MultiLabelTally if planner.images.store.multi_label else _Tally)(planner, world)
    with evaluating(network, planner):
        for number in range(len(planner.batches)):
            if stop_asked():
                break
            batch = take(number)
            logits = logits_for(network, batch.images, flip_average)
            tally.add(logits, batch.labels)
            if watch:
                watch(logits)
    *flat, stopping = world.sum_(torch.cat([tally.totals.flatten(), tally.totals.new_tensor([stop_asked()])])).tolist()
    if stopping:
        return None
    score = tally.score(np.array(flat).reshape(tally.totals.shape), flip_average)
    if score.images != len(planner.images):
        raise RuntimeError(f"Validation saw {score.images} images of {len(planner.images)}.")
    return score


class _Tally:
    """Adds up a rank's batches in `totals`, without waiting for the device. `score` gets all the ranks' sum of them."""

    def __init__(self, planner: ValidationPlanner, world: World) -> None:
        self._images = planner.images
        # One column for each of the network's outputs that is some image's label.
        self.totals = torch.zeros(5, int(planner.images.labels.max()) + 1, dtype=torch.int64, device=world.device)

    def add(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        self.totals.index_add_(1, labels, _figures_by_image(logits, labels))

    def score(self, by_class: np.ndarray, flip_averaged: bool) -> Score:
        store = self._images.store
        seen, top1, top5, not_finite, loss = by_class.sum(1).tolist()
        # `evaluate` may have mapped the store's labels to other outputs.
        outputs, examples = np.unique(self._images.labels, return_index=True)
        names = (store.classes[label] for label in store.labels(self._images.split)[examples])
        per_class = dict(zip(names, (100 * by_class[1, outputs] / by_class[0, outputs]).tolist(), strict=True))
        mean_loss = loss * LOSS_UNIT / max(seen - not_finite, 1)
        return Score(seen, 100 * top1 / seen, 100 * top5 / seen, not_finite, flip_averaged, mean_loss, per_class)


class _MultiLabelTally:
    """As `_Tally`. Ranking needs all the outputs, so each rank also keeps its own, in the host's memory."""

    def __init__(self, planner: ValidationPlanner, world: World) -> None:
        self._world = world
        self._classes = planner.images.store.classes
        samples = np.concatenate([np.empty(0, np.intp), *(batch.samples for batch in planner.batches)])
        self._truth = scored_labels(planner.images).take(samples)
        on_gpu = world.device.type == "cuda"
        self._logits = torch.empty(len(samples), len(self._classes), dtype=torch.float32, pin_memory=on_gpu)
        self._done = 0
        self.totals = torch.zeros(3, dtype=torch.int64, device=world.device)

    def add(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        broken = ~logits.isfinite().all(1)
        losses = _in_units(F.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum(1), broken)
        self.totals += torch.stack([torch.ones_like(broken), broken, losses]).sum(1)
        rows = self._logits[self._done : self._done + len(logits)]
        rows.copy_(logits.masked_fill(broken[:, None], -math.inf), non_blocking=True)
        self._done += len(logits)

    def score(self, totals: np.ndarray, flip_averaged: bool) -> MultiLabelScore:
        """Reading `totals` has waited for the device, and so for the copies of the outputs."""
        seen, not_finite, loss = totals.tolist()
        images, given, found, precision = figures_by_class(self._logits.numpy(), self._truth, self._world)
        present = np.flatnonzero(images)
        per_class = {self._classes[label]: 100 * float(precision[label]) for label in present}
        return MultiLabelScore(
            images=seen,
            mean_ap=statistics.fmean(per_class.values()),
            f1=float(200 * found.sum() / (images.sum() + given.sum())),
            not_finite=not_finite,
            flip_averaged=flip_averaged,
            loss=loss * LOSS_UNIT / max(seen - not_finite, 1),
            per_class=per_class,
            macro_f1=statistics.fmean(200 * found[present] / (images + given)[present]),
        )


def scored_labels(images: StoredImages) -> ClassSets:
    """Return the labels of a multi-label store's validation images, or refuse a set that no score can be given for."""
    assert images.class_sets is not None
    if not len(images.class_sets.labels):
        raise UserError(
            f"None of the {len(images):,} validation images of {images.store.root} has a label, so there is no "
            "precision to measure. Pack labelled ones, or train with --set holdout=0.1 to score on training images."
        )
    return images.class_sets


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
    losses = _in_units(F.cross_entropy(logits, labels, reduction="none"), ~finite)
    return torch.cat([torch.stack([torch.ones_like(finite), hits[:, 0], hits.any(1), ~finite]), losses[None]])


def _in_units(losses: torch.Tensor, left_out: torch.Tensor) -> torch.Tensor:
    return (losses.clamp(max=1e5).masked_fill(left_out, 0) / LOSS_UNIT).long()


def warn_if_lossy(images: StoredImages) -> None:
    """Warn of validation JPEGs that prep encoded coarsely."""
    codec = images.store.manifest.splits[images.split].columns[str(images.size)].codec
    if not (codec and codec.quality and codec.quality < FULL_CHROMA_QUALITY):
        return
    # An image that needed no shrinking kept its bytes, and so its checksum.
    sample = range(0, len(images), len(images) // 16 + 1)
    if [entry.crc for entry in images.store.catalog(images.split, sample)] != list(images.column.index["crc"][sample]):
        log.warning(
            "The validation images of size %s are stored as %s, which can lower %s by a point or more. For an "
            "accuracy to publish, evaluate at the size full, or on a store that is packed anew.",
            images.size,
            codec,
            measures_for(images.store.multi_label).main.name,
        )
