"""The rate and the moving average at every step, and the steps of an epoch, beside timm's and torch's own code."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler

from fastimagenet.recipe import (
    Recipe,
    RecipeError,
    dump_recipe,
    load_recipe,
    override_warnings,
    parse_recipe,
    plan_epochs,
    plan_warnings,
)

STEPS = 7
PEAK = 0.05


def recipe_with(epochs=20, batch=10, **keys):
    return Recipe(**{"ranks": 1} | keys, phases=[{"epochs": epochs, "size": 16, "batch": batch, "lr": PEAK}])


def planned(**keys):
    return plan_epochs(recipe_with(**keys), 10 * STEPS)


def assert_rates(expected, **keys):
    rates = [epoch.rate(step) for epoch in planned(**keys) for step in range(STEPS)]
    assert rates == pytest.approx(expected, rel=1e-12, abs=1e-16)


@pytest.mark.parametrize("lr_at", ["epoch-start", "step-start", "previous-epoch"])
@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize("shape", ["cosine", "polynomial", "step"])
def test_rates_are_timms(lr_at, prefix, shape):
    theirs, ours = {
        "cosine": ({"sched": "cosine"}, {"lr_floor": 0.02, "cooldown_epochs": 4}),
        "polynomial": ({"sched": "poly", "decay_rate": 2}, {"lr_floor": 0.02, "cooldown_epochs": 4}),
        "step": ({"sched": "step", "decay_epochs": 8}, {"lr_steps": [8 + 3 * prefix, 16 + 3 * prefix]}),
    }[shape]
    sgd = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    scheduler, epochs = pytest.importorskip("timm.scheduler").create_scheduler_v2(
        sgd,
        num_epochs=20,
        warmup_epochs=3,
        warmup_lr=0.01 * PEAK,
        warmup_prefix=prefix,
        min_lr=0.02 * PEAK,
        cooldown_epochs=4,
        step_on_epochs=lr_at != "step-start",
        updates_per_epoch=STEPS,
        **theirs,
    )
    expected = []
    for epoch in range(epochs):
        for _ in range(STEPS):
            expected.append(sgd.param_groups[0]["lr"])
            scheduler.step_update(len(expected))
        scheduler.step(epoch if lr_at == "previous-epoch" else epoch + 1)  # as DeiT calls it, or timm
    warmup = {"warmup_epochs": 3, "warmup_start": 0.01, "warmup_mode": "prefix" if prefix else "overlap"}
    assert_rates(expected, epochs=epochs, lr_shape=shape, lr_at=lr_at, **warmup, **ours)


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize(("mode", "warmup"), [("prefix", lr_scheduler.LinearLR), ("constant", lr_scheduler.ConstantLR)])
@pytest.mark.parametrize(
    ("keys", "decay"),
    [
        ({"lr_shape": "cosine", "lr_floor": 0.1}, lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 15, 0.1 * PEAK)),
        ({"lr_shape": "step", "lr_steps": [11, 17]}, lambda sgd: lr_scheduler.StepLR(sgd, 6)),
    ],
)
def test_rates_are_torchvisions(mode, warmup, keys, decay):
    sgd = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    main = decay(sgd)
    scheduler = lr_scheduler.SequentialLR(sgd, [warmup(sgd, 0.01, total_iters=5), main], [5])
    expected = []
    for _ in range(20):
        expected += [sgd.param_groups[0]["lr"]] * STEPS
        sgd.step()
        scheduler.step()
    assert_rates(expected, lr_at="epoch-start", warmup_epochs=5, warmup_start=0.01, warmup_mode=mode, **keys)


CONVNEXT = {
    "lr_shape": "cosine",
    "lr_at": "step-start",
    "warmup_epochs": 3,
    "warmup_mode": "inclusive",
    "lr_floor": 0.1,
}


def test_an_inclusive_warm_up_has_both_of_its_ends():
    sgd = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    scheduler = lr_scheduler.CosineAnnealingLR(sgd, 17 * STEPS, 0.1 * PEAK)
    expected = torch.linspace(0, PEAK, 3 * STEPS, dtype=torch.float64).tolist()
    for _ in range(17 * STEPS):
        expected += scheduler.get_last_lr()
        sgd.step()
        scheduler.step()
    assert_rates(expected, **CONVNEXT)


@pytest.mark.parametrize("ranks", [1, 3, 8])
@pytest.mark.parametrize("drop_last", [False, True])
@given(images=st.integers(256, 3000), batch=st.integers(1, 32))
def test_an_epoch_has_as_many_steps_as_their_loaders(ranks, drop_last, images, batch):
    repeating = pytest.importorskip("timm.data.distributed_sampler").RepeatAugSampler
    for repeats, kind in ((1, DistributedSampler), (3, repeating)):
        loader = DataLoader(range(images), batch, sampler=kind(range(images), ranks, 0), drop_last=drop_last)
        recipe = recipe_with(1, batch, ranks=ranks, repeats=repeats, drop_last=drop_last)
        assert plan_epochs(recipe, images)[0].steps == len(loader)


def test_an_epoch_of_few_images_is_not_cut_to_nothing():
    assert [plan_epochs(recipe_with(repeats=3, drop_last=True), images)[0].steps for images in (5, 255)] == [1, 25]


def timms_average(**options):
    def start(network):
        average = pytest.importorskip("timm.utils").ModelEmaV3(network, 0.9, **options)
        return average.module, lambda epoch, step: average.update(network, epoch * STEPS + step + 1)

    return start


def deits_average(network):
    average = pytest.importorskip("timm.utils").ModelEma(network, 0.9)
    return average.ema, lambda epoch, step: average.update(network)


def torchvisions_average(network):
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)

    def update(epoch, step):
        if step % 3 == 0:
            average.update_parameters(network)
            average.n_averaged *= epoch >= 2

    return average.module, update


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({"ema_warmup": "copy"}, timms_average()),
        ({"ema_warmup": "power"}, timms_average(use_warmup=True)),
        ({"ema_warmup": "none"}, deits_average),
        ({"ema_warmup": "follow", "ema_every": 3}, torchvisions_average),
    ],
)
def test_the_average_is_theirs_after_every_step(keys, start):
    network = torch.nn.Linear(4, 1).requires_grad_(False)
    theirs, update = start(network)
    ours = network.weight.clone()
    for epoch in planned(epochs=6, ema=0.9, warmup_epochs=2, **keys):
        for step in range(STEPS):
            network.weight.normal_()
            update(epoch.number, step)
            ours.lerp_(network.weight, epoch.average_weight(step))
            torch.testing.assert_close(ours, theirs.weight)


def test_an_average_that_would_keep_its_random_start_is_pointed_out():
    recipe = recipe_with(300, 4096, ema=0.9999, ema_warmup="none")
    (warning,) = plan_warnings(plan_epochs(recipe, 8192))
    assert "600 steps: 97% of the weights" in warning
    for fitting in (recipe, recipe.stretched(3)):
        assert not list(plan_warnings(plan_epochs(fitting, 1_281_167)))
    for remedy in ({"ema_warmup": "ramp"}, {"ema": 0.99}, {"ema": 0}):
        assert not list(plan_warnings(plan_epochs(recipe.replace(**remedy), 8192)))


def test_an_average_that_would_miss_the_end_of_a_short_run_is_pointed_out():
    recipe = load_recipe("torchvision-v2", epochs=2)
    (warning,) = plan_warnings(plan_epochs(recipe, 10_000))
    assert "lack the last 9 of the run's 20 steps" in warning
    assert not list(plan_warnings(plan_epochs(recipe.replace(ema_every=1), 10_000)))
    assert not list(plan_warnings(plan_epochs(recipe, 1_281_167)))


def test_stretching_and_rescaling_keep_the_shares_of_the_run():
    rate = {"lr_shape": "cosine", "warmup_epochs": 4, "warmup_start": 0.1, "cooldown_epochs": 2, "lr_floor": 0.01}
    recipe = recipe_with(mixup=1, mix_off_epoch=16, ema=0.99, ema_every=2, ema_warmup="follow", **rate)
    longer = recipe.stretched(60)
    assert (longer.warmup_epochs, longer.cooldown_epochs, longer.mix_off_epoch) == (12, 6, 48)
    assert longer.ema**3 == pytest.approx(recipe.ema)
    assert parse_recipe(dump_recipe(longer)) == longer
    assert recipe.stretched(20) == recipe
    assert recipe.replace(mix_off_epoch=1).stretched(2).mix_off_epoch == 1
    assert recipe.replace(ema_warmup="ramp").stretched(60).ema == recipe.ema
    for one, four in zip(plan_epochs(recipe, 160), plan_epochs(recipe.rescaled(4), 160), strict=True):
        assert four.rate(3) == pytest.approx(4 * one.rate(15))
        assert 1 - four.average_weight(2) == pytest.approx((1 - one.average_weight(2)) ** 4)


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"warmup_epochs": 5, "cooldown_epochs": 15}, "leave none of the run's 20 epochs"),
        ({"lr_shape": "triangular", "cooldown_epochs": 10}, "leave none"),
        ({"crop_ratio": [2, 0.5]}, r"Write \[0.5, 2.0\]"),
        ({"auto_augment": "ta_wide", "randaugment": 9}, "Keep one"),
        ({"auto_augment": "augmix-m5"}, "rand-m9"),
        ({"auto_augment": "rand-m9-tweights"}, "the part 'tweights'"),
        ({"crop_ratio": [1e-9, 1]}, "from 0.01 to 100"),
        ({"optimizer": "schedule-free-adamw", "ema": 0.9}, "Set ema = 0"),
        ({"optimizer": "schedule-free-adamw", "momentum": 0}, "momentum above 0"),
        ({"optimizer": "lamb", "nesterov": True}, "nesterov = false"),
        ({"aa": "3a"}, "Did you mean 'auto_augment'"),
        ({"mixup_prob": 0.5}, "Did you mean 'mix_prob'"),
        ({"mixup_off_epoch": 5}, "Did you mean 'mix_off_epoch'"),
        ({"warmup_lr": 1e-6}, "Did you mean 'warmup_start'"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(keys, phrase):
    with pytest.raises(RecipeError, match=phrase):
        recipe_with(**keys)


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"cooldown_epochs": 1}, {"lr_shape": "cosine"}),
        ({"warmup_start": 0.1, "warmup_mode": "overlap", "lr_at": "epoch-start"}, {"warmup_epochs": 1}),
        ({"ema_every": 2, "ema_warmup": "none"}, {"ema": 0.9}),
        ({"eps": 1e-6, "beta2": 0.9}, {"optimizer": "lamb"}),
        ({"sync_bn": True}, {"ranks": 2}),
        ({"drop_path_ramp": False}, {"drop_path": 0.1}),
        ({"bce_reduction": "mean", "bce_threshold": 0, "bce_bias": False}, {"loss": "bce"}),
        ({"objective_options": {"gamma": 2}}, {"objective": "mine:focal"}),
        ({"augment_pixels": True}, {"augment": "mine:tint"}),
        ({"erasing_mode": "pixel", "erasing_count": 2}, {"random_erasing": 0.1}),
        ({"mix_prob": 0.5, "mix_off_epoch": 3}, {"cutmix": 1}),
    ],
)
def test_a_key_without_effect_is_pointed_out(keys, remedy):
    assert {warning.partition(" has no effect")[0] for warning in recipe_with(**keys).warnings()} == set(keys)
    assert not recipe_with(**keys, **remedy).warnings()


def test_settings_that_a_short_run_outlasts_or_wastes_are_pointed_out():
    recipe = recipe_with(lr_at="previous-epoch", warmup_epochs=5)
    assert not recipe.warnings()
    assert "50% of this short run" in load_recipe(recipe, ["lr_at=previous-epoch"], 4).warnings()[0]
    (warning,) = load_recipe("deit-tiny", ["lr_at=previous-epoch"], epochs=30).warnings()
    assert "a warm-up of 0.5 epochs is one jump" in warning
    assert not load_recipe("deit-tiny", ["lr_at=step-end"], epochs=30).warnings()
    assert recipe_with(mixup=1, mix_off_epoch=20).warnings() == ["mix_off_epoch is 20, and the run ends at 20."]


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"optimizer": "lamb", "weight_decay": 0}, "it is Adam here"),
        ({"optimizer": "schedule-free-adamw"}, "needs a warm-up"),
        ({"optimizer": "schedule-free-adamw", "warmup_epochs": 1, "lr_shape": "cosine"}, "does not decay"),
        ({"no_decay": "timm", "no_bias_wd": True}, "no_bias_wd has no effect"),
    ],
)
def test_an_optimizers_unlikely_settings_are_pointed_out(keys, phrase):
    (warning,) = recipe_with(**keys).warnings()
    assert phrase in warning


def test_a_schedule_free_run_is_told_of_decaying_phases_and_never_to_decay():
    keys = ["optimizer=schedule-free-adamw", "warmup_epochs=1"]
    assert any("Give every phase the peak" in each for each in load_recipe("demo", keys).warnings())
    assert not load_recipe("demo", [*keys, "lr=0.003"]).warnings()
    assert not override_warnings("demo", [*keys, "lr=0.003"])


def test_an_empty_value_takes_an_optional_key_away():
    recipe = load_recipe("rsb-a3", ["bce_threshold=", "no_decay="])
    assert (recipe.bce_threshold, recipe.no_decay) == (None, None)
    assert parse_recipe(dump_recipe(recipe)) == recipe
    with pytest.raises(RecipeError, match="weight_decay cannot be ''"):
        load_recipe("rsb-a3", ["weight_decay="])
