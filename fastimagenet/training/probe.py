"""`probe`: nearest-neighbour and linear classifiers on a frozen network's features, which are computed once."""

import logging
import os
import re
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from fastimagenet import user_code
from fastimagenet.data.loader.plans import ValidationPlanner
from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.image_keys import image_keys, set_aside
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import size_to_read
from fastimagenet.distributed.ranks import is_first_rank
from fastimagenet.distributed.world import World, join_world
from fastimagenet.errors import UserError
from fastimagenet.inference.classifiers import NEIGHBOURS, LinearProbe, fit_linear, knn_choices
from fastimagenet.inference.features import FeatureCache, Features
from fastimagenet.inference.options import ProbeOptions
from fastimagenet.inference.setup import InferenceSetup
from fastimagenet.inference.validation import Score, validate, warn_if_lossy
from fastimagenet.models import from_transformers
from fastimagenet.models.build import library_of
from fastimagenet.runs.inputs import short_digest
from fastimagenet.runs.locate import find_store, keeping_downloads, staged
from fastimagenet.runs.origin import read_origin, without_seen
from fastimagenet.training.code_record import digest_of_tensors
from fastimagenet.training.cpu_tuning import has_native_bf16, keeping_freed_memory
from fastimagenet.training.probe_run import ProbeRun, recipe_for_probe
from fastimagenet.utils.console import show_messages
from fastimagenet.utils.files import cache_folder, checked_folder

HELD_OUT_SHARE = 0.1
PATIENCE_SECONDS = 24 * 3600  # the other ranks wait while the first one fits

log = logging.getLogger(__name__)


class ProbeResult(NamedTuple):
    """What `probe` returns. Accuracies are in percent, on the validation images.

    Attributes:
        images: How many validation images were scored.
        knn_top1: The accuracy of the weighted nearest neighbours.
        linear_top1, linear_top5: The accuracies of the linear classifier.
        linear_c: The regularisation that was chosen, as the `C` of scikit-learn's `LogisticRegression` on the same
            features. Smaller is stronger. With two classes, scikit-learn's is twice this.
        left_out: How many validation images the weights had trained on. No figure counts them.
    """

    images: int
    knn_top1: float
    linear_top1: float
    linear_top5: float
    linear_c: float
    left_out: int


@ProbeOptions.listed_in
@keeping_downloads()
def probe(
    data: str | os.PathLike[str],
    weights: str | Path,
    *,
    out: str | os.PathLike[str] | None = None,
    neighbours: int = NEIGHBOURS,
    cache: str | os.PathLike[str] | None = None,
    **options: Any,
) -> ProbeResult:
    """Score a frozen network's features with nearest neighbours and a linear classifier, alone or under torchrun.

    Every image is prepared as `evaluate` prepares it, and goes through the network once. The classifiers learn from the
    store's training images, and are scored on its validation images, without any that the weights have trained on.

    Args:
        data: A store that `pack` made, with one label for each image: a folder, or an `s3://` address.
        weights: A run folder, a weights file, `"timm:NAME"` or `"hf:NAME"`, with or without a head.
        out: A run folder to write, whose network has the linear classifier as its head.
        neighbours: How many of the nearest training images vote.
        cache: The folder that keeps the features. By default it is `~/.cache/fastimagenet/features`.
        **options: `size`, `source`, `rect`, `flip_average`, `arch`, `crop_pct`, `interpolation`, `resize_mode`, `mean`,
            `std`, `batch`, `precision`, `device` and `workers`, which `evaluate` explains. Without `precision`, the
            validation images run in fp32, and the training images in half precision where a sample agrees with fp32.

    Returns:
        The accuracies, which are the same on every rank.

    Raises:
        UserError: If the weights or the store cannot be read, or `out` holds another run.
    """
    started = time.monotonic()
    show_messages(is_first_rank(), unless_configured=True)
    checked = ProbeOptions.checked(options)
    if tries_half := checked.precision == "auto":
        checked = checked.model_copy(update={"precision": "fp32"})
    if not isinstance(neighbours, int) or neighbours < 1:
        raise UserError(f"neighbours cannot be {neighbours!r}. Make it a whole number from 1.")
    folder = checked_folder("--cache", cache_folder() / "features" if cache is None else cache)
    address = os.fspath(data)
    store = _find_store(address)
    with ExitStack() as held:
        if callable(checked.arch):
            checked = checked.model_copy(update=held.enter_context(user_code.supplying({"arch": checked.arch})))
        held.enter_context(torch.random.fork_rng(devices=[]))
        world = held.enter_context(join_world(checked.device, PATIENCE_SECONDS))
        held.enter_context(keeping_freed_memory(world.device))
        setup = InferenceSetup(weights, checked, world.device, for_features=True)
        if library_of(setup.trained.arch) == "transformers" and not setup.trained.outputs:
            from_transformers.remove_pooler_layer(setup.network)
        train, val, left_out = _images(address, store, setup, str(weights))
        kept = FeatureCache(folder, setup, _digest_of(setup), world)
        sample = kept.sample(train)
        for_training = kept
        if tries_half and (half := _fast_dtype(world)):
            for_training = kept.in_half_if_close(half, *sample)
        run = None
        if out is not None:
            recipe = recipe_for_probe(str(weights), setup, for_training.dtype, train.size, val.size, world.size)
            run = ProbeRun(address, recipe, os.fspath(out), setup, started, held)
            world.from_each(lambda: run.try_head(*sample))
        log.info("Probing %s, from the stored sizes %s and %s.", setup.in_words(), train, val)
        known = for_training.features(train)
        scored = kept.features(val)

        def classify() -> tuple[float, LinearProbe, Score] | None:
            if known is None or scored is None:
                return None
            kept.make_room([known.path, scored.path])
            return _classify(train, known, kept.planner(val), scored, neighbours, world.device)

        classified = world.from_each(classify)[0]
        assert classified
        knn_top1, linear, score = classified
        if run:
            run.save(linear, score, kept.planner(val))
    return ProbeResult(score.images, knn_top1, score.top1, score.top5, linear.c, left_out)


def _find_store(address: str) -> Store:
    store = find_store(address)
    if store.multi_label:
        raise UserError(
            f"{address} has several labels for an image, and probe needs one. Train a head with: fastimagenet train "
            "DATA --schedule fine-tune --set freeze=all-but-head"
        )
    for split in ("train", "val"):
        store.split(split)  # a store without it is refused before any weights are read
    return store


def _images(address: str, store: Store, setup: InferenceSetup, weights: str) -> tuple[StoredImages, StoredImages, int]:
    """Return the training images, the validation images that are new to the weights, and how many are not."""
    _, val_source = setup.stage(address, store, "val")
    train_source = size_to_read(store, "val", val_source, held_out=True)  # the nearest that the training split has
    whole = staged(address, store, {"train": [train_source], "val": [val_source]})
    unseen, left_out = without_seen(whole, [read_origin(weights)])
    val = StoredImages(unseen, "val", val_source)
    warn_if_lossy(val)
    if left_out:
        log.warning("Leaving out %s validation images that the weights have trained on.", f"{left_out:,}")
    return StoredImages(whole, "train", train_source), val, left_out


def _fast_dtype(world: World) -> torch.dtype | None:
    if world.device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if all(world.from_each(has_native_bf16)) else None


def _digest_of(setup: InferenceSetup) -> str:
    """The tensors themselves count, since a file or a published name may come to hold others."""
    arch = setup.trained.arch
    code = user_code.file_digests(arch) if user_code.is_reference(arch) else {}
    layers = re.sub(r"0x\w+", "", str(setup.network))  # a layer may print a function's address
    return short_digest([digest_of_tensors([*setup.network.parameters(), *setup.network.buffers()]), layers, code])


def _classify(
    train: StoredImages,
    known: Features,
    planner: ValidationPlanner,
    scored: Features,
    neighbours: int,
    device: torch.device,
) -> tuple[float, LinearProbe, Score]:
    """Return the neighbours' top-1, the linear classifier on the CPU, and its score."""
    classes = len(train.store.classes)
    labels = torch.from_numpy(train.labels[known.samples].astype(np.int64)).to(device)
    right = torch.from_numpy(planner.images.labels[scored.samples].astype(np.int64)).to(device)
    hits = (knn_choices(known.rows, labels, scored.rows, classes, neighbours) == right).sum().item()
    is_held_out = set_aside(image_keys(train.store, "train").best, train.labels, HELD_OUT_SHARE, "holdout")
    log.info("Fitting the linear classifier, and tuning it on %s held-out training images.", f"{is_held_out.sum():,}")
    linear = fit_linear(known.rows, labels, classes, torch.from_numpy(is_held_out[known.samples]).to(device))
    head = nn.Linear(linear.weight.shape[1], classes, device=device)
    head.load_state_dict({"weight": linear.weight, "bias": linear.bias})
    starts = np.cumsum([0, *(len(batch.samples) for batch in planner.batches)])

    def take(number: int) -> Batch:
        rows = slice(*starts[number : number + 2])
        return Batch(torch.tensor(scored.rows[rows], device=device), right[rows], right[:0])

    score = validate(head, planner, take, World(device))
    assert isinstance(score, Score)
    return 100 * hits / len(right), LinearProbe(linear.weight.cpu(), linear.bias.cpu(), linear.c), score
