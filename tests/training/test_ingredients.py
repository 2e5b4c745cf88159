"""Rates, losses, augmentation and blurpool beside their references; then all of them in one run."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from safetensors.torch import load_file
from support import assert_same_run
from torch import nn
from torch.optim import lr_scheduler

from fastimagenet.data.loader.plans import TrainingPlanner
from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.reader import Store
from fastimagenet.models.blurpool import add_blurpool
from fastimagenet.recipe import dump_recipe, load_recipe, parse_recipe, plan_epochs
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.objective import BatchAugmentation, RecipeLoss, TrainingBatch

TWO_PHASES = "ranks = 1\n[[phase]]\nepochs = 4\nsize = 16\nbatch = 10\nlr = 2\n[[phase]]\nepochs = 6\nsize = 32\n"


def recipe_with(*keys):
    return parse_recipe(TWO_PHASES, overrides=keys)


@pytest.mark.parametrize(
    ("keys", "reference"),
    [
        ("lr_shape=linear lr_floor=0.1", lambda sgd: lr_scheduler.LinearLR(sgd, 1, 0.1, 40)),
        ("lr_shape=cosine lr_floor=0.1", lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 40, 0.2)),
        ("lr_shape=polynomial lr_power=3", lambda sgd: lr_scheduler.PolynomialLR(sgd, 40, 3)),
        ("lr_shape=step lr_steps=[5,8]", lambda sgd: lr_scheduler.MultiStepLR(sgd, [16, 31])),
        ("lr_shape=triangular", lambda sgd: lr_scheduler.LinearLR(sgd, 1, 0, 40)),
    ],
)
def test_a_shape_warms_up_and_then_follows_torchs_scheduler_across_phases(keys, reference):
    epochs = plan_epochs(recipe_with("warmup_epochs=2", *keys.split()), 50)
    sgd = torch.optim.SGD([torch.zeros(1)], lr=2)
    scheduler, expected = reference(sgd), [0.2 * step for step in range(1, 11)]
    for _ in range(40):
        sgd.step()
        scheduler.step()
        expected += scheduler.get_last_lr()
    assert [epoch.rate(step) for epoch in epochs for step in range(5)] == pytest.approx(expected)


def test_a_triangle_peaks_midway_whatever_the_batches():
    epochs = plan_epochs(recipe_with("lr_shape=triangular", "phase.2.batch=25"), 50)
    assert [epoch.rate(epoch.steps - 1) for epoch in epochs] == pytest.approx(
        [0.4, 0.8, 1.2, 1.6, 2, 1.6, 1.2, 0.8, 0.4, 0]
    )


@given(st.integers(8, 400), st.integers(8, 400), st.integers(2, 40), st.integers(1, 64))
def test_a_size_ramp_moves_one_way_between_its_ends(first, last, epochs, step):
    recipe = recipe_with(f"phase.2.size=[{first},{last}]", f"phase.2.epochs={epochs}", f"size_step={step}")
    sizes = [epoch.phase.size for epoch in plan_epochs(recipe, 50)[4:]]
    assert (sizes[0], sizes[-1], len(sizes)) == (first, last, epochs)
    assert sizes == sorted(sizes, reverse=last < first)
    assert all(size % step == 0 for size in set(sizes) - {first, last})
    assert parse_recipe(dump_recipe(recipe)) == recipe


@given(st.sampled_from(["dawn-1-machine", "mosaic-mild", "swin-t"]), st.integers(7, 400))
def test_stretching_keeps_every_phase_and_its_share(name, epochs):
    written, stretched = load_recipe(name), load_recipe(name, epochs=epochs)
    assert stretched.epochs == epochs
    assert stretched.warmup_epochs / epochs == pytest.approx(written.warmup_epochs / written.epochs)
    assert [each.lr for each in stretched.phases] == [each.lr for each in written.phases]
    for old, new in zip(written.phases, stretched.phases, strict=True):
        assert new.epochs >= 1
        assert epochs < written.epochs or abs(new.epochs - old.epochs * epochs / written.epochs) <= 1
    assert parse_recipe(dump_recipe(stretched)) == stretched


def test_losses_are_timms(device):
    losses = pytest.importorskip("timm.loss")
    logits, labels = torch.randn(6, 10, device=device), torch.arange(6, device=device)
    batch = TrainingBatch(logits, labels, labels, None, None, None)
    smoothed = RecipeLoss(recipe_with("label_smoothing=0.1"))(nn.Identity(), batch)
    torch.testing.assert_close(smoothed, losses.LabelSmoothingCrossEntropy(0.1)(logits, labels))
    bce = RecipeLoss(recipe_with("label_smoothing=0.1", "loss=bce"))(nn.Identity(), batch)
    torch.testing.assert_close(bce, losses.BinaryCrossEntropy(0.1, sum_classes=True)(logits, labels))


@pytest.mark.parametrize(("keys", "cut"), [("mixup=5", 0), ("cutmix=5", 1), ("mixup=5 cutmix=5 mix_switch=0.25", 0.25)])
def test_mixed_labels_have_the_shares_of_the_mixed_pixels(device, keys, cut):
    torch.manual_seed(0)
    mix, labels = BatchAugmentation(recipe_with(*keys.split()), 3), torch.arange(3, device=device)
    # Each image is white in its label's channel.
    images = torch.eye(3, device=device)[:, :, None, None].repeat(1, 1, 16, 16)
    batches = [mix(Batch(images, labels, labels)) for _ in range(100)]
    for mixed, shares in batches:
        torch.testing.assert_close(mixed.mean((2, 3)), shares)
        assert shares.max() < 1
        assert mixed.is_contiguous(memory_format=torch.channels_last)
    assert np.mean([len(mixed[0, 0].unique()) == 2 for mixed, _ in batches]) == pytest.approx(cut, abs=0.12)


def test_flips_alternate_and_draws_do_not_depend_on_the_batch(store):
    planner = TrainingPlanner(StoredImages(Store(store), "train", 32), 16, 0.5, 0, "alternating", 9)
    plans = [planner.plan(epoch, 0, 100) for epoch in range(3)]
    flips = [plan.crops["flip"][np.argsort(plan.samples)].astype(bool) for plan in plans]
    assert (flips[0] != flips[1]).all()
    assert (flips[0] == flips[2]).all()
    assert 30 < flips[0].sum() < 70
    assert (planner.plan(0, 40, 10).augmentation.choices == plans[0].augmentation.choices[40:50]).all()
    assert set(plans[0].augmentation.choices.flat) == set(range(28))


def test_blurpool_is_timms_and_spares_the_stem(device):
    blur = pytest.importorskip("timm.layers").BlurPool2d
    stem, strided = nn.Conv2d(3, 16, 3, 2), nn.Conv2d(16, 4, 3, 2)
    reference = [stem, nn.MaxPool2d(3, 1, 1), blur(16, pad_mode="constant")]
    images = torch.randn(2, 3, 32, 32, device=device)
    pooled = nn.Sequential(*reference).to(device)(images)
    kernel = torch.tensor([[1, 2, 1], [2, 4, 2], [1, 2, 1]], device=device).expand(16, 1, 3, 3) / 16
    expected = strided.to(device)(torch.conv2d(pooled, kernel, padding=1, groups=16))
    network = nn.Sequential(stem, nn.MaxPool2d(3, 2, 1), strided)
    assert add_blurpool(network, True) == 2
    torch.testing.assert_close(network.to(device)(images), expected)


@given(st.integers(2, 9), st.integers(2, 9), st.sampled_from([2, 3, (1, 2)]), st.sampled_from([0, 1]))
def test_a_strided_1x1_convolution_sees_the_fully_blurred_input(height, width, stride, padding):
    conv, features = nn.Conv2d(16, 4, 1, stride, padding), torch.randn(2, 16, height, width, requires_grad=True)
    kernel = torch.tensor([[1, 2, 1], [2, 4, 2], [1, 2, 1]]).expand(16, 1, 3, 3) / 16
    expected = conv(torch.conv2d(features, kernel, padding=1, groups=16))
    assert add_blurpool(nn.Sequential(conv), True) == 1
    torch.testing.assert_close(conv(features), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), features) for each in (conv(features), expected))
    )


EVERYTHING = (
    "lr_shape=cosine warmup_epochs=1 momentum=0.8 max_momentum=0.9 clip_grad=1 ema=0.9 blurpool=true mixup=0.8 "
    "cutmix=1 label_smoothing=0.1 randaugment=9 flip=alternating flip_average=true val_every=3 phase.1.size=[8,16] "
)


@pytest.mark.parametrize(
    "more", ["optimizer=muon lr=0.01 nesterov=true loss=bce", "optimizer=lars lr=0.5 decoupled_decay=true"]
)
@pytest.mark.lengthy
def test_with_every_ingredient_a_run_resumes_exactly_and_is_the_same_on_any_processes(
    cli, store, recipe, tmp_path, more
):
    settings = [f"--set={key}" for key in (EVERYTHING + more).split()]
    command = ("train", store, "--schedule", recipe, "--device=cpu", *settings, "--out")
    printed = on_ranks(2, *command, tmp_path / "unbroken").ok().out
    assert on_ranks(2, *command, tmp_path / "resumed", TROUBLE="SIGTERM:1:11").code == 75
    assert "Resuming at epoch 1, step 2" in on_ranks(2, *command, tmp_path / "resumed").ok().err
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    cli(*command, tmp_path / "alone").ok()
    alone, two = (load_file(tmp_path / run / "model.safetensors") for run in ("alone", "unbroken"))
    torch.testing.assert_close(alone, two, rtol=1e-3, atol=1e-4)

    header, *rows = (line.split("\t") for line in printed.splitlines())
    assert (header[-1], [row[0] for row in rows]) == ("flipAveraged", ["~~2", "~~3"])
    assert "flip-averaged" in cli("report", tmp_path / "unbroken").ok().out
    # The published weights are the average, and a checkpoint gives the same.
    for weights in (tmp_path / "unbroken", max(tmp_path.glob("unbroken/checkpoints/*"))):
        score = cli("evaluate", store, "--weights", weights, "--arch=tiny:troubled", "--batch=4", "--json").json()
        assert [f"{score['top1']:.3f}", f"{score['top5']:.3f}", score["flip_averaged"]] == [*rows[-1][2:4], True]


def test_a_run_stops_at_its_target_and_is_then_finished(cli, store, recipe, tmp_path):
    command = ("train", store, "--schedule", recipe, "--out", tmp_path, "--set=stop_at=top5=20", "--epochs=9")
    assert "Stopping: epoch 0 reached" in cli(*command).ok().err
    assert [each["epoch"] for each in RunFolder(tmp_path).read_metrics() if each["kind"] == "epoch"] == [0]
    assert parse_recipe(json.loads((tmp_path / "run.json").read_text())["recipe"]).epochs == 9
    assert "already finished" in cli(*command).ok().err


@pytest.mark.parametrize(
    ("name", "epochs", "batch", "peak", "cost"),
    [
        ("alibaba-2020", 21, 2048, 1.2, (12 * 96**2 + 6 * 128**2 + 2 * 224**2 + 288**2) / 224**2),
        ("ffcv-40-epochs", 40, 4096, 1.7, (32 * 160**2 + 8 * 192**2) / 224**2),
        ("mosaic-mild", 36, 2048, 2.048, 11.9),
        ("mlperf-4.0", 37, 3200, 11, 37),
        ("swin-t", 300, 1024, 1e-3, 300),
    ],
)
def test_later_recipes_have_their_published_figures(cli, name, epochs, batch, peak, cost):
    outcome = cli("schedule", "show", name, "--json")
    shown = outcome.json()
    assert outcome.err == ""
    assert (len(shown["epochs"]), shown["ranks"] * shown["epochs"][0]["batch"]) == (epochs, batch)
    assert max(each["lr_last"] for each in shown["epochs"]) == pytest.approx(peak)
    assert shown["cost"] == pytest.approx(cost, abs=0.05)


@pytest.mark.parametrize(("name", "budget"), [("fast-resnet50", 10), ("faster-resnet50", 8)])
def test_a_candidate_keeps_its_budget_and_says_what_it_is(cli, name, budget):
    (listed,) = (each for each in cli("schedule", "list", "--json").json() if each["name"] == name)
    assert "candidate" in listed["about"]
    assert math.ceil(load_recipe(name).cost) <= budget


def test_show_plots_a_stretched_recipe(cli, tmp_path):
    outcome = cli("schedule", "show", "mlperf-4.0", "--epochs=70", "--plot", tmp_path / "plot.svg").ok()
    assert outcome.out.endswith("70 epochs, with the pixels of 70.0 epochs at 224.\n")
    assert all(words in (tmp_path / "plot.svg").read_text() for words in ("size in", "global batch", "learning rate"))
    cli("schedule", "show", "demo", "--plot", tmp_path / "plot.pdf").refused(".png or .svg")
    cli("schedule", "show", "dawn-1-machine", "--epochs=3").refused("7 phases")
