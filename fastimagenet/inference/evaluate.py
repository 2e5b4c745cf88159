"""`evaluate`: the accuracy of trained weights on a store's validation images."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import nn

from fastimagenet.data.loader.framing import Filter
from fastimagenet.data.loader.plans import ValidationPlanner
from fastimagenet.data.loader.prefetch import Batch, Prefetcher, make_renderer
from fastimagenet.data.loader.renderer import Stage
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.format import Size, parse_size
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset
from fastimagenet.distributed.ranks import DeviceChoice, is_first_rank
from fastimagenet.distributed.world import World, join_world
from fastimagenet.errors import UserError, some_of
from fastimagenet.inference.answers import NO_ANSWER, Answers, MultiLabelScore
from fastimagenet.inference.right_labels import match_labels, read_labels_file
from fastimagenet.inference.validation import VAL_BATCH, Score, best_five, validate, warn_if_lossy
from fastimagenet.models.failures import explained
from fastimagenet.models.layers import DTYPES, cast_network, logits_of
from fastimagenet.models.matching import outputs_by_class, require_same_appearance
from fastimagenet.models.preprocessing import given_parts
from fastimagenet.models.trained import Trained, as_classifier, load_trained
from fastimagenet.recipe.recipe import ResizeMode
from fastimagenet.runs.locate import find_store, keeping_downloads, staged
from fastimagenet.runs.origin import read_origin, without_seen
from fastimagenet.utils.console import CountingProgress, show_messages
from fastimagenet.utils.files import user_path

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, planner: ValidationPlanner, world: World) -> None:
        self._planner = planner
        self._world = world
        self._choices: list[torch.Tensor] = []
        self._confidence: list[torch.Tensor] = []

    def add(self, logits: torch.Tensor) -> None:
        """Take the logits of this rank's next batch, without waiting for the device."""
        broken = ~logits.isfinite().all(1)
        self._choices.append(best_five(logits).masked_fill(broken[:, None], NO_ANSWER))
        # In fp32 the most confident mistakes would all tie at 1.
        self._confidence.append(logits.double().softmax(1).amax(1).masked_fill(broken, 0))

    def gather(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the choices and the confidence of all images, in the store's order, on every rank."""
        shares = filter(None, self._world.from_each(self._own))
        samples, choices, confidence = map(np.concatenate, zip(*shares, strict=True))
        order = np.argsort(samples)
        return choices[order], confidence[order]

    def _own(self) -> tuple[np.ndarray, ...]:
        if not self._choices:  # there are more ranks than batches
            return ()
        samples = np.concatenate([batch.samples for batch in self._planner.batches])
        return samples, torch.cat(self._choices).cpu().numpy(), torch.cat(self._confidence).cpu().numpy()


class Evaluation(Score):
    """A `Score`, with what only `evaluate` measures. These are no fields of the tuple, which unpacks as a `Score`."""

    calibration_error: float | None  # in percent; None if no image gave finite outputs
    multi_label: MultiLabelScore | None  # against the file `labels`
    answers: Answers
    left_out: int  # validation images that the weights had trained on, and that no figure counts


@keeping_downloads()
def evaluate(
    data: str | os.PathLike[str],
    weights: str | Path,
    *,
    size: int | None = None,
    source: Size | None = None,
    rect: bool | None = None,
    arch: str | None = None,
    flip_average: bool | None = None,
    own_classes: bool = False,
    labels: str | os.PathLike[str] | None = None,
    crop_pct: float | None = None,
    interpolation: Filter | None = None,
    resize_mode: ResizeMode | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    batch: int = VAL_BATCH,
    precision: str = "fp32",
    device: DeviceChoice = "auto",
    workers: int | None = None,
) -> Evaluation:
    """Score `weights` on the validation images of the store `data`, alone or under torchrun.

    Args:
        weights: A run folder, a weights file, "timm:NAME" or "hf:NAME". By default, our own weights are scored as
            their run validated them. Those of a run with `classes` are scored on those classes only.
        size: The side of the crops, in pixels.
        source: The stored size to cut them from.
        rect: Cut rectangles that follow the images' aspect ratios.
        arch: The network, for a file that does not name it, or to allow importing a `module:function` one.
        flip_average: Average each image's outputs with its mirror image's.
        own_classes: Choose only among the classes that have validation images, as ImageNet-R and -A are scored.
        labels: A JSON file of several right labels an image, such as ImageNet-ReaL's, for `multi_label`.
        crop_pct, interpolation, resize_mode, mean, std: These take the place of the weights' own preprocessing.
    """
    show_messages(is_first_rank(), unless_configured=True)
    for name, value, allowed in (("precision", precision, list(DTYPES)), ("device", device, get_args(DeviceChoice))):
        if value not in allowed:
            raise UserError(f"{name} cannot be {value!r}. Make it one of {', '.join(allowed)}.")
    for name, number in (("batch", batch), ("size", size), ("workers", workers)):
        if number is not None and number < 1:
            raise UserError(f"{name} cannot be {number}. Make it 1 or more.")
    given = given_parts(mean, std, size=size, crop_pct=crop_pct, interpolation=interpolation, resize_mode=resize_mode)
    rect = cuts_rectangles(rect, resize_mode)
    labels_path = None if labels is None else user_path(labels)
    listed = read_labels_file(labels_path) if labels_path else {}
    store = find_store(data := os.fspath(data))
    stored = store.split("val").sizes
    with join_world(device) as world:
        trained = as_classifier(load_trained(str(weights), arch, size, rect, given), weights)
        ours = trained.description
        preprocessing = trained.preprocessing
        require_same_appearance(ours, store, "val")
        as_in_the_run = ours is not None and size in (None, ours.val_size)
        if source is None:
            source = (
                parse_size(str(ours.val_source)) if ours and as_in_the_run and ours.val_source in stored else stored[-1]
            )
        rect = bool(ours and ours.rect_val) if rect is None else rect
        flip_average = bool(ours and ours.flip_average) if flip_average is None else flip_average
        source = store.size_at_least("val", source)
        store = whole = staged(data, store, {"val": [source]})
        if ours and ours.subset:
            store = _only_classes(store, ours.classes)
        store, left_out = without_seen(store, [read_origin(str(weights))])
        images = StoredImages(store, "val", source)
        warn_if_lossy(images)
        if left_out:
            log.warning("Leaving out %s validation images that the weights have trained on.", f"{left_out:,}")
        output_of = outputs_by_class(store.classes, [store.classes[n] for n in np.unique(images.labels)], trained)
        network, kept, images.labels = _matched(trained, store, images.labels, output_of, own_classes)
        indices = store.indices("val", np.arange(len(images)))
        right = match_labels(labels_path, listed, whole, indices, output_of) if labels_path else {}
        right_labels = _with_choices(right, output_of, kept)
        planner = ValidationPlanner(images, trained.size, batch, rect, world.rank, world.size, preprocessing)
        log.info(
            "Evaluating %s crops of %d pixels, from the stored size %s (%s).",
            *("rectangular" if rect else "centre", planner.size, images.size, preprocessing.in_words()),
        )

        network = cast_network(network, world.device, DTYPES[precision])
        normalisation = preprocessing.normalisation(DTYPES[precision])
        recorder = Recorder(planner, world)
        own_images = sum(len(each.samples) for each in planner.batches)
        with (
            Prefetcher(make_renderer("auto", world.device, workers, [images]), normalisation) as prefetcher,
            CountingProgress("evaluated", own_images, visible=world.is_main) as progress,
            explained(f"Evaluating at {planner.size} pixels", "Lower --batch.", "Change --size, or leave out --rect."),
        ):

            def take(_: int) -> Batch:
                taken = prefetcher.take()
                progress.advance(len(taken.labels))
                return taken

            prefetcher.prepare([Stage([images])], None, world.first_error)
            prefetcher.follow(map(planner.plan, planner.batches))
            score = validate(network, planner, take, world, flip_average=flip_average, watch=recorder.add)
        choices, confidence = recorder.gather()
    assert score  # nothing asks it to stop
    if score.not_finite:
        log.warning("%d images gave NaN or infinite outputs, and count as wrong.", score.not_finite)
    classes = _names_of(kept, output_of, trained)
    answers = Answers(whole.root.absolute(), source, classes, indices, images.labels, choices, confidence, right_labels)
    result = Evaluation(*score)
    result.answers = answers
    result.calibration_error = answers.calibration_error()
    result.left_out = left_out
    result.multi_label = answers.multi_label_score()
    return result


def cuts_rectangles(rect: bool | None, resize_mode: ResizeMode | None) -> bool | None:
    """Return whether to cut rectangles, or None for as the weights say. "squash" and "pad" make squares."""
    if resize_mode in (None, "crop"):
        return rect
    if rect:
        raise UserError(f"--resize-mode {resize_mode} makes every picture a square. Leave out --rect.")
    return False


def _only_classes(store: Store, classes: list[str]) -> Store:
    """Return the part of `store` that weights trained on a subset are scored on."""
    shared = set(classes).intersection(store.classes)
    if len(shared) in (0, len(store.classes)):  # with none, `outputs_by_class` explains
        return store
    log.info(
        "The weights were trained on a subset. Scoring %d of the store's %d classes.", len(shared), len(store.classes)
    )
    if missing := [name for name in classes if name not in shared]:
        log.warning("The store lacks some of the weights' classes: %s.", some_of(missing))
    return subset(store, shared)


def _matched(
    trained: Trained, store: Store, labels: np.ndarray, output_of: dict[str, int], own_classes: bool
) -> tuple[nn.Module, np.ndarray, np.ndarray]:
    """Return the network to score, the outputs that it keeps, and which of those is right for each of `labels`."""
    distinct, positions = np.unique(labels, return_inverse=True)
    outputs = np.array([output_of[store.classes[label]] for label in distinct])
    if own_classes:
        log.info("Choosing among the %d of the network's %d classes that have images.", len(outputs), trained.outputs)
        # In the network's order, so that a tie goes the same way as among all outputs.
        kept = np.sort(outputs)
        return _SomeOutputs(trained.network, kept), kept, np.searchsorted(kept, outputs)[positions]
    if len(outputs) < trained.outputs:
        log.info(
            "Only %d of the network's %d classes have images. To choose among those alone, as the published scores "
            "of ImageNet-R and -A do, add --own-classes.",
            *(len(outputs), trained.outputs),
        )
    return trained.network, np.arange(trained.outputs), outputs[positions]


def _names_of(kept: np.ndarray, output_of: dict[str, int], trained: Trained) -> list[str]:
    names = dict(enumerate(trained.classes or ())) | {output: name for name, output in output_of.items()}
    return [names.get(output, f"output {output}") for output in kept.tolist()]


def _with_choices(
    right: dict[int, list[str]], output_of: dict[str, int], kept: np.ndarray
) -> dict[int, dict[str, int | None]]:
    """Add to each right label its place among the `kept` outputs."""
    places = {output: place for place, output in enumerate(kept.tolist())}
    place_of = {name: places[output] for name, output in output_of.items() if output in places}
    if hopeless := sum(place_of.keys().isdisjoint(names) for names in right.values()):
        log.warning("%d images have only right labels that the network cannot choose, and count as wrong.", hopeless)
    return {row: {name: place_of.get(name) for name in names} for row, names in right.items()}


class _SomeOutputs(nn.Module):
    kept: torch.Tensor

    def __init__(self, network: nn.Module, kept: np.ndarray) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("kept", torch.from_numpy(kept))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return logits_of(self.network(images))[:, self.kept]
