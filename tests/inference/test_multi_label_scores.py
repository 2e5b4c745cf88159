"""Validation on a multi-label store, beside torchmetrics and scikit-learn."""

import math
import pickle
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from sklearn.metrics import average_precision_score
from tagged import CLASSES, draw_tagged, pack_with_tags
from torch import nn
from torchmetrics.functional.classification import multilabel_average_precision, multilabel_f1_score

from fastimagenet.data.loader.plans import ValidationPlanner
from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.class_sets import ClassSets
from fastimagenet.data.store.reader import Store
from fastimagenet.distributed.world import World, join_world
from fastimagenet.inference.average_precision import figures_by_class
from fastimagenet.inference.validation import validate

CPU = World(torch.device("cpu"))
ABSENT = 2  # the class that no validation image has
BROKEN = {1: math.nan, 7: math.inf, 10: -math.inf}  # by image; the last has no label


def sets_of(truth):
    return ClassSets.of(map(np.flatnonzero, truth), truth.shape[1])


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 5), st.sampled_from([0, 1, 3, 1000]))
def test_each_class_has_scikit_learns_precision(seed, images, classes, levels):
    chance = np.random.default_rng(seed)
    logits = chance.integers(-levels, levels + 1, (images, classes)).astype(np.float32)
    truth = chance.random((images, classes)) < chance.choice([0, 0.1, 0.5, 1], classes)
    figures = figures_by_class(logits, sets_of(truth), CPU)
    columns = zip(truth.T, logits.T, strict=True)
    expected = [average_precision_score(has, outputs) if has.any() else math.nan for has, outputs in columns]
    np.testing.assert_allclose(figures.average_precision, expected, rtol=1e-12)
    np.testing.assert_array_equal(figures[:3], [truth.sum(0), (logits > 0).sum(0), (truth & (logits > 0)).sum(0)])


@pytest.mark.lengthy
def test_imagenets_size_needs_little_memory_beside_the_outputs():
    chance = np.random.default_rng(0)
    logits = chance.random((50_000, 1000), np.float32)
    truth = ClassSets.of(chance.integers(1000, size=(50_000, 3)).tolist(), 1000)
    tracemalloc.start()
    figures = figures_by_class(logits, truth, CPU)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes / 10
    assert figures.average_precision[7] == pytest.approx(average_precision_score(truth.multi_hot()[:, 7], logits[:, 7]))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    tags = draw_tagged(folder / "pictures", train=6)
    for name in tags:
        tags[name] = [each for each in tags[name] if name.startswith("train") or each != CLASSES[ABSENT]]
    return pack_with_tags(folder / "pictures", tags, folder / "store", [16]).root


def outputs():
    """Whole numbers, so that many tie, and some lie on the threshold."""
    logits = torch.randint(-2, 3, (30, len(CLASSES)), generator=torch.Generator().manual_seed(0)).float()
    for image, value in BROKEN.items():
        logits[image, 0] = value
    return logits


def score_of(data, world, batch, **options):
    planner = ValidationPlanner(StoredImages(Store(data), "val", 16), 16, batch, False, world.rank, world.size)

    def take(number):
        plan = planner.plan(planner.batches[number])
        return Batch(outputs()[plan.samples].to(world.device), torch.tensor(plan.labels).float().to(world.device), None)

    return validate(nn.Identity(), planner, take, world, **options)


def test_the_score_is_torchmetrics(data, device):
    score = score_of(data, World(torch.device(device)), 7)
    truth = torch.tensor(Store(data).class_sets("val").multi_hot()).long()
    assert [bool(truth[image].any()) for image in BROKEN] == [True, True, False]
    finite = outputs().isfinite().all(1)
    probabilities = outputs().sigmoid().masked_fill(~finite[:, None], 0)
    present = [label for label in range(len(CLASSES)) if label != ABSENT]
    of_present = (probabilities[:, present], truth[:, present], len(present))
    assert list(score.per_class) == [CLASSES[label] for label in present]
    precisions = 100 * multilabel_average_precision(*of_present, average=None)
    assert list(score.per_class.values()) == pytest.approx(precisions.tolist())
    assert score.mean_ap == pytest.approx(100 * multilabel_average_precision(*of_present).item())
    assert score.macro_f1 == pytest.approx(100 * multilabel_f1_score(*of_present).item())
    assert score.f1 == pytest.approx(100 * multilabel_f1_score(probabilities, truth, 6, average="micro").item())
    loss = F.binary_cross_entropy_with_logits(outputs()[finite], truth[finite].float(), reduction="sum") / finite.sum()
    assert (score.images, score.not_finite, score.loss) == (30, 3, pytest.approx(loss.item()))


def save_scores(data, folder):
    with join_world("cpu") as world:
        # With batches of 16 a rank has none, and in the last validation one rank is asked to stop.
        scores = [score_of(data, world, batch) for batch in (4, 16)]
        scores.append(score_of(data, world, 4, stop_asked=lambda: world.rank == 1))
        Path(folder, str(world.rank)).write_bytes(pickle.dumps(scores))


@pytest.mark.lengthy
def test_every_rank_of_three_has_exactly_one_ranks_score(data, tmp_path):
    on_ranks(3, before=partial(save_scores, data, tmp_path)).ok()
    alone = score_of(data, CPU, 4)
    assert [pickle.loads((tmp_path / rank).read_bytes()) for rank in "012"] == [[alone, alone, None]] * 3
