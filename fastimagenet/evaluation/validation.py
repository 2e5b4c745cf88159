"""Accuracy over a validation set, counted in integers so that it is exact on any number of processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from fastimagenet.distributed.world import World
from fastimagenet.loading.plans import ValidationPlanner
from fastimagenet.loading.prefetch import Batch

VAL_BATCH = 128


class Score(NamedTuple):
    images: int
    top1: float  # percent
    top5: float
    not_finite: int  # images with NaN or infinite outputs, which count as wrong
    flip_averaged: bool = False


@contextmanager
def evaluating(network: nn.Module, planner: ValidationPlanner) -> Iterator[None]:
    tuning, training = torch.backends.cudnn.benchmark, network.training
    # Tuning convolutions pays for a shape that recurs, and not for dozens of rectangles.
    torch.backends.cudnn.benchmark = tuning and len({batch.shape for batch in planner.all_batches}) == 1
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        network.train(training)
        torch.backends.cudnn.benchmark = tuning


def validate(
    network: nn.Module,
    planner: ValidationPlanner,
    take: Callable[[], Batch],
    world: World,
    stop_asked: Callable[[], bool] = lambda: False,
    *,
    flip_average: bool = False,
) -> Score | None:
    """Score this rank's batches of `planner`, which `take` gives in order, and add up over all ranks.

    None, on every rank, if any of them was asked to stop.
    """
    counts = torch.zeros(4, dtype=torch.int64, device=world.device)
    with evaluating(network, planner):
        for _ in planner.batches:
            if stop_asked():
                break
            images, labels = take()
            logits = network(images).float()
            if flip_average:
                logits = logits + network(images.flip(3)).float()
            finite = logits.isfinite().all(1)
            hits = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]) & finite[:, None]
            counts += torch.stack([torch.ones_like(finite), hits[:, 0], hits.any(1), ~finite]).sum(1)
    seen, top1, top5, not_finite, stopping = world.sum_(torch.cat([counts, counts.new_tensor([stop_asked()])])).tolist()
    if stopping:
        return None
    if seen != len(planner.images):
        raise RuntimeError(f"Validation saw {seen} images of {len(planner.images)}.")
    return Score(seen, 100 * top1 / seen, 100 * top5 / seen, not_finite, flip_average)
