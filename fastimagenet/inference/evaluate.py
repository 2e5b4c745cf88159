"""`evaluate`: the accuracy of trained weights on a store's validation images."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastimagenet.data.loader.plans import ValidationPlanner
from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset, whole_of
from fastimagenet.distributed.ranks import is_first_rank
from fastimagenet.distributed.world import World, join_world
from fastimagenet.errors import UserError, some_of
from fastimagenet.inference.answers import NO_ANSWER, Answers, MultiLabelAnswers, RightLabelsScore
from fastimagenet.inference.average_precision import THRESHOLD
from fastimagenet.inference.options import InferenceOptions
from fastimagenet.inference.right_labels import match_labels, read_labels_file
from fastimagenet.inference.setup import InferenceSetup
from fastimagenet.inference.sigmoids import require_same_kind, with_sigmoids
from fastimagenet.inference.validation import AnyScore, MultiLabelScore, Score, best_five, validate, warn_if_lossy
from fastimagenet.models.layers import logits_of
from fastimagenet.models.matching import output_names, outputs_by_class
from fastimagenet.models.trained import Trained
from fastimagenet.runs.locate import find_store, keeping_downloads
from fastimagenet.runs.origin import read_origin, without_seen
from fastimagenet.utils.console import show_messages
from fastimagenet.utils.files import user_path

Keep = Callable[[torch.Tensor], tuple[torch.Tensor, ...]]  # from a batch's logits, tensors with a row for each image

log = logging.getLogger(__name__)


class Evaluation(Score):
    """What `evaluate` returns: a `Score` with some more attributes. As a tuple, it unpacks as a `Score` does.

    Attributes:
        calibration_error: How far the network's confidence is from its accuracy, in percent: the expected calibration
            error over 15 bins. It is None if no image gave finite outputs.
        multi_label: The `images`, `top1` and `top5` against the file `labels`, or None without that file.
        answers: What the network answered for each image: its `choices`, best first, and its `confidence`, beside
            the image's `labels` and `names`. `answers.mistakes()` gives the wrong rows, most confident first.
        left_out: How many validation images the weights had trained on. No figure counts them.
        subset: The classes that were scored, if the weights were trained on only some of the store's. Otherwise None.
    """

    calibration_error: float | None
    multi_label: RightLabelsScore | None
    answers: Answers
    left_out: int
    subset: list[str] | None


class MultiLabelEvaluation(MultiLabelScore):
    """What `evaluate` returns for a multi-label store: a `MultiLabelScore` with some more attributes.

    Attributes:
        answers: The images' `names`, and the arrays `labels`, `probabilities`, `given`, `missed` and `extra`, which
            have a row for each image and a column for each of `classes`. `answers.mistakes()` gives the rows with a
            missed or an extra label, most confident first.
        left_out: How many validation images the weights had trained on. No figure counts them.
        subset: The classes that were scored, if the weights were trained on only some of the store's. Otherwise None.
    """

    answers: MultiLabelAnswers
    left_out: int
    subset: list[str] | None


AnyEvaluation = Evaluation | MultiLabelEvaluation


@InferenceOptions.listed_in
@keeping_downloads()
def evaluate(
    data: str | os.PathLike[str],
    weights: str | Path,
    *,
    own_classes: bool = False,
    labels: str | os.PathLike[str] | None = None,
    multi_label: bool = False,
    **options: Any,
) -> Evaluation | MultiLabelEvaluation:
    """Measure the accuracy of trained weights on a store's validation images, alone or under torchrun.

    By default, a run's weights are scored as its last phase validated them, and other weights as their file or their
    library says. Images that the weights have trained on are left out. The weights of a run with the recipe key
    `classes` are scored on those classes only. A multi-label store gets the mean average precision and F1.

    Args:
        data: A store that `pack` made: a folder, or an `s3://` address.
        weights: A run folder, a weights file, `"timm:NAME"` or `"hf:NAME"`. The file may be another program's
            checkpoint, and `"FILE#key"` chooses among several networks in it.
        own_classes: Let the network choose only among the classes that have validation images, as the published
            scores of ImageNet-R and ImageNet-A do.
        labels: A JSON file that gives each image several right labels, such as `{"cat/1.jpg": ["cat", "sofa"]}` or
            ImageNet-ReaL's `real.json`. It adds a second score, `multi_label`.
        multi_label: Take each output as the logit of a sigmoid of its own, for another program's multi-label weights
            that do not say so.

    Keyword Args:
        size (int | None): The side of the crops that the network sees, in pixels. By default it is the weights' own.
        source (int | str | None): The stored size to cut the crops from: a short side in pixels, or `"full"`. By
            default it is the one that the run validated on. For other weights or another `size`, it is the largest.
        rect (bool | None): Cut rectangles that follow the images' shapes, in place of squares. By default it is as
            the run validated.
        flip_average (bool | None): Average each image's outputs with its mirror image's. By default it is as the run
            validated.
        arch (str | Callable | None): The network, for a file that does not name it: a name such as `"resnet50"` or
            `"timm:convnext_tiny"`. A network of your own always needs it, since a weights file never chooses which
            code runs. Give `"module:function"`, or what you gave to `train` as `network`.
        crop_pct (float | None): The crop's share of the resized picture, as in timm: the short side is resized to
            `size / crop_pct`. By default, this and the next four are the weights' own.
        interpolation (str | None): The resizing filter, `"bilinear"` or `"bicubic"`.
        resize_mode (str | None): How a picture is made square. `"crop"` cuts off its ends, `"squash"` resizes both
            sides, and `"pad"` fits the long side and fills the rest with the mean colour.
        mean (Sequence[float] | None): What is subtracted from red, green and blue, for pixels from 0 to 1. Give
            `std` with it.
        std (Sequence[float] | None): What they are then divided by.
        batch (int): How many images the network takes at a time. The default is 128.
        precision (str): The format that the network computes in: `"fp32"`, the default, `"fp16"` or `"bf16"`.
        device (str): `"cpu"`, `"cuda"`, or the default `"auto"`, which takes a GPU if there is one.
        workers (int | None): The loader's threads in each process. By default it is the process's share of the cores.

    Returns:
        The score, which is the same on every rank.

    Raises:
        UserError: If the weights or the store cannot be read, their classes cannot be matched, or only one of them
            is multi-label.
    """
    show_messages(is_first_rank(), unless_configured=True)
    checked = InferenceOptions.checked(options)
    store = find_store(os.fspath(data))
    store.split("val")  # a store without one is refused before any weights are read
    if store.multi_label and (own_classes or labels is not None):
        raise UserError(
            f"{os.fspath(data)} is a multi-label store: its images have their own lists of labels, and each class is "
            f"scored by itself. Leave out {'--own-classes' if own_classes else '--labels'}."
        )
    labels_path = None if labels is None else user_path(labels)
    listed = read_labels_file(labels_path) if labels_path else {}
    with join_world(checked.device) as world:
        setup = InferenceSetup(weights, checked, world.device)
        trained = with_sigmoids(setup.trained, weights) if multi_label else setup.trained
        require_same_kind(trained, weights, store, os.fspath(data))
        whole, source = setup.stage(os.fspath(data), store, "val")
        part = _part_for(trained, whole)
        scored = _with_outputs_as_classes(setup, whole, part) if whole.multi_label else part
        store, left_out = without_seen(scored, [read_origin(str(weights))])
        images = StoredImages(store, "val", source)
        warn_if_lossy(images)
        if left_out:
            log.warning("Leaving out %s validation images that the weights have trained on.", f"{left_out:,}")
        result: AnyEvaluation
        if whole.multi_label:
            result = _evaluate_multi_label(setup, images, world)
        else:
            result = _evaluate_single_label(setup, images, world, own_classes, labels_path, listed)
    if result.not_finite:
        log.warning("%d images gave NaN or infinite outputs, and count as wrong.", result.not_finite)
    result.left_out = left_out
    result.subset = None if part is whole else part.classes
    return result


def _evaluate_single_label(
    setup: InferenceSetup,
    images: StoredImages,
    world: World,
    own_classes: bool,
    labels_path: Path | None,
    listed: list[list[int]] | dict[str, list],
) -> Evaluation:
    store = images.store
    output_of = outputs_by_class(store.classes, [store.classes[n] for n in np.unique(images.labels)], setup.trained)
    kept = _match_outputs(setup, images, output_of, own_classes)
    indices = store.indices("val", np.arange(len(images)))
    right = match_labels(labels_path, listed, whole_of(store), indices, output_of) if labels_path else {}
    right_labels = _with_choices(right, output_of, kept)
    score, (choices, confidence) = _score(setup, images, world, _best_choices)
    assert isinstance(score, Score)
    names = output_names(setup.trained, output_of, "output {}")
    classes = [names[n] for n in kept]
    result = Evaluation(*score)
    result.answers = Answers(
        store.root.absolute(), images.size, classes, indices, images.labels, choices, confidence, right_labels
    )
    result.calibration_error = result.answers.calibration_error()
    result.multi_label = result.answers.multi_label_score()
    return result


def _evaluate_multi_label(setup: InferenceSetup, images: StoredImages, world: World) -> MultiLabelEvaluation:
    store = images.store
    score, (logits,) = _score(setup, images, world, _all_logits)
    assert isinstance(score, MultiLabelScore)
    indices = store.indices("val", np.arange(len(images)))
    labels = store.class_sets("val").multi_hot()
    result = MultiLabelEvaluation(*score)
    result.answers = MultiLabelAnswers(
        store.root.absolute(), images.size, store.classes, indices, labels, logits > THRESHOLD, logits, score.per_class
    )
    return result


def _score(setup: InferenceSetup, images: StoredImages, world: World, keep: Keep) -> tuple[AnyScore, list[np.ndarray]]:
    """Return the score, and what `keep` makes of each image's logits."""
    log.info("Evaluating %s, from the stored size %s.", setup.in_words(), images.size)
    preprocessing = setup.preprocessing
    planner = ValidationPlanner(
        images, preprocessing.size, setup.batch, setup.rect, world.rank, world.size, preprocessing
    )
    recorder = Recorder(planner, world, keep)
    own_images = sum(len(each.samples) for each in planner.batches)
    with (
        setup.running("evaluated", own_images, visible=world.is_main) as progress,
        setup.prefetching(images, map(planner.plan, planner.batches), world.first_error) as prefetcher,
    ):

        def take(_: int) -> Batch:
            taken = prefetcher.take()
            progress.advance(len(taken.labels))
            return taken

        score = validate(setup.network, planner, take, world, flip_average=setup.flip_average, watch=recorder.add)
    assert score  # nothing asks it to stop
    return score, recorder.gather()


def _best_choices(logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    broken = ~logits.isfinite().all(1)
    confidence = logits.double().softmax(1).amax(1)  # in fp32 the most confident mistakes would all tie at 1
    return best_five(logits).masked_fill(broken[:, None], NO_ANSWER), confidence.masked_fill(broken, 0)


def _all_logits(logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (logits.masked_fill(~logits.isfinite().all(1, keepdim=True), torch.nan),)


class Recorder:
    """Keeps what the network answered for each image."""

    def __init__(self, planner: ValidationPlanner, world: World, keep: Keep = _best_choices) -> None:
        self._planner = planner
        self._world = world
        self._keep = keep
        self._batches: list[tuple[torch.Tensor, ...]] = []

    def add(self, logits: torch.Tensor) -> None:
        """Take the logits of this rank's next batch, without waiting for the device."""
        self._batches.append(self._keep(logits))

    def gather(self) -> list[np.ndarray]:
        """Return what was kept of all images, in the store's order, on every rank."""
        shares = filter(None, self._world.from_each(self._own))
        samples, *kept = map(np.concatenate, zip(*shares, strict=True))
        order = np.argsort(samples)
        return [each[order] for each in kept]

    def _own(self) -> tuple[np.ndarray, ...]:
        if not self._batches:  # there are more ranks than batches
            return ()
        samples = np.concatenate([batch.samples for batch in self._planner.batches])
        return samples, *(torch.cat(each).cpu().numpy() for each in zip(*self._batches, strict=True))


def _part_for(trained: Trained, store: Store) -> Store:
    """Return the part of `store` that the weights are scored on, which is all unless they were trained on a subset."""
    if not (trained.description and trained.description.subset):
        return store
    classes = trained.description.classes
    shared = set(classes).intersection(store.classes)
    if len(shared) in (0, len(store.classes)):  # with none, `outputs_by_class` explains
        return store
    log.info(
        "The weights were trained on a subset. Scoring %d of the store's %d classes.", len(shared), len(store.classes)
    )
    if missing := [name for name in classes if name not in shared]:
        log.warning("The store lacks some of the weights' classes: %s.", some_of(missing))
    return subset(store, shared)


def _match_outputs(
    setup: InferenceSetup, images: StoredImages, output_of: dict[str, int], own_classes: bool
) -> np.ndarray:
    """Return the outputs that the network is to choose among, and turn the images' labels into places among those."""
    distinct, positions = np.unique(images.labels, return_inverse=True)
    outputs = np.array([output_of[images.store.classes[label]] for label in distinct])
    kept = np.arange(setup.trained.outputs)
    if own_classes:
        log.info("Choosing among the %d of the network's %d classes that have images.", len(outputs), len(kept))
        kept = np.sort(outputs)  # in the network's order, so that a tie goes the same way as among all outputs
        _keep_outputs(setup, kept.tolist())
    elif len(outputs) < len(kept):
        log.info(
            "Only %d of the network's %d classes have images. To choose among those alone, as the published scores "
            "of ImageNet-R and -A do, add --own-classes.",
            *(len(outputs), len(kept)),
        )
    images.labels = np.searchsorted(kept, outputs)[positions]
    return kept


def _with_outputs_as_classes(setup: InferenceSetup, whole: Store, part: Store) -> Store:
    """Return the classes of a multi-label store that the network has, and make those its only outputs, in one order."""
    needed = [part.classes[label] for label in np.flatnonzero(part.class_sets("val").counts())]
    output_of = outputs_by_class(part.classes, needed, setup.trained)
    classes = sorted(output_of.keys() & part.classes, key=output_of.__getitem__)
    if len(classes) < setup.trained.outputs:
        log.info("Scoring the %d of the network's %d classes that the store has.", len(classes), setup.trained.outputs)
        _keep_outputs(setup, [output_of[name] for name in classes])
    return whole if classes == whole.classes else subset(whole, classes)


def _keep_outputs(setup: InferenceSetup, outputs: list[int]) -> None:
    columns = torch.tensor(outputs, device=setup.device)
    setup.network.register_forward_hook(lambda _, __, output: logits_of(output)[:, columns])


def _with_choices(
    right: dict[int, list[str]], output_of: dict[str, int], kept: np.ndarray
) -> dict[int, dict[str, int | None]]:
    """Add to each right label its place among the `kept` outputs."""
    places = {output: place for place, output in enumerate(kept.tolist())}
    place_of = {name: places[output] for name, output in output_of.items() if output in places}
    if unreachable := sum(place_of.keys().isdisjoint(names) for names in right.values()):
        log.warning("%d images have only right labels that the network cannot choose, and count as wrong.", unreachable)
    return {row: {name: place_of.get(name) for name in names} for row, names in right.items()}
