"""The warm-up, constant and decay schedule, the recipe that --cool-down makes, and shortened warm-ups."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastimagenet.recipe import (
    Recipe,
    RecipeError,
    builtin_recipes,
    dump_recipe,
    load_recipe,
    parse_recipe,
    plan_epochs,
)
from fastimagenet.recipe.continuing import cooled_down, train_alike

STEPS = 7
PEAK = 0.05


def recipe_with(*phases, **keys):
    return Recipe(ranks=1, phases=[{"size": 16, "batch": 10, "lr": PEAK} | each for each in phases], **keys)


def planned(recipe):
    return plan_epochs(recipe, 10 * STEPS)


def rates(epochs):
    return [epoch.rate(step) for epoch in epochs for step in range(epoch.steps)]


@pytest.mark.parametrize(("shape", "theirs"), [("constant", "linear"), ("linear", "linear"), ("cosine", "cosine")])
def test_the_rate_is_that_of_transformers_at_every_step(shape, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    scheduler = pytest.importorskip("transformers.optimization").get_wsd_schedule(
        optimizer, 2 * STEPS, 3 * STEPS, num_stable_steps=5 * STEPS, decay_type=theirs
    )
    expected = [PEAK * scheduler.lr_lambdas[0](step) for step in range(10 * STEPS)]
    recipe = recipe_with({"epochs": 10}, warmup_epochs=2, decay_epochs=3, lr_shape=shape, lr_at="step-start")
    assert rates(planned(recipe)) == pytest.approx(expected, rel=1e-12, abs=1e-16)
    assert not recipe.warnings()
    assert recipe.stretched(20).decay_epochs == 6


PHASES = st.fixed_dictionaries(
    {
        "epochs": st.integers(2, 7),
        "size": st.sampled_from([16, 48, [16, 96], [64, 24]]),
        "batch": st.sampled_from([10, 20]),
        "lr": st.sampled_from([0.03, 0.1]),
    }
)
KEYS = st.fixed_dictionaries(
    {"warmup_epochs": st.sampled_from([0, 0.3, 1]), "ema": st.just(0.9), "mixup": st.just(0.2)},
    optional={
        "lr_at": st.sampled_from(["step-start", "epoch-start", "previous-epoch"]),
        "warmup_mode": st.sampled_from(["overlap", "inclusive", "constant"]),
        "ema_warmup": st.sampled_from(["none", "follow", "power"]),
        "lr_floor": st.just(0.1),
        "mix_off_epoch": st.integers(1, 9),
        "val_every": st.integers(1, 3),
    },
)


@given(st.lists(PHASES, min_size=1, max_size=3), KEYS, st.sampled_from([None, "linear", "cosine"]), st.data())
def test_cooling_down_leaves_the_past_alone_and_falls_to_the_floor(phases, keys, shape, data):
    recipe = recipe_with(*phases, **keys, **{"lr_shape": shape, "decay_epochs": 1} if shape else {})
    done = data.draw(st.integers(1, recipe.epochs - bool(shape)))
    more = data.draw(st.integers(1, 9))
    cooled = cooled_down(recipe, done, more)
    before, after = planned(recipe)[:done], planned(cooled)
    assert len(after) == done + more
    assert rates(after[:done]) == rates(before)
    assert [each.phase.size for each in after] == [each.phase.size for each in before + before[-1:] * more]
    assert train_alike(before, after[:done])
    assert parse_recipe(dump_recipe(cooled)) == cooled == cooled_down(cooled, done, more)
    if recipe.lr_at != "previous-epoch":  # whose warm-up ends an epoch late
        falling = rates(after[done:])
        assert falling == sorted(set(falling), reverse=True)
        assert falling[0] <= before[-1].phase.lr[1]
    if recipe.lr_at in ("step-end", "epoch-start"):
        assert rates(after)[-1] == pytest.approx(before[-1].phase.lr[1] * recipe.lr_floor)


@pytest.mark.parametrize(
    ("phase", "keys", "done", "phrase"),
    [
        ({}, {"warmup_epochs": 3}, 2, "has not warmed up"),
        ({}, {}, 0, "has not warmed up"),
        ({}, {}, 11, "the recipe ends before"),
        ({}, {"decay_epochs": 3}, 8, "the decay began after 7 epochs"),
        ({}, {"lr_shape": "cosine"}, 5, "lowers it from the start"),
        ({"lr": [0.1, 0.01]}, {}, 5, r"lr = \[0.1, 0.01\]"),
        ({"lr": [0.1, 0]}, {}, 10, r"lr = \[0.1, 0.0\]"),
    ],
)
def test_a_rate_that_is_not_steady_is_not_cooled_down(phase, keys, done, phrase):
    with pytest.raises(RecipeError, match=phrase):
        cooled_down(recipe_with({"epochs": 10} | phase, **keys), done, 2)


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [({"warmup_epochs": 8}, "do not fit"), ({"lr_shape": "step", "lr_steps": [3]}, "list the drops in lr_steps")],
)
def test_a_decay_that_cannot_be_is_refused(keys, phrase):
    with pytest.raises(RecipeError, match=phrase):
        recipe_with({"epochs": 10}, decay_epochs=3, **keys)


@pytest.mark.parametrize(
    ("keys", "change"),
    [
        ({"warmup_epochs": 1}, {"epochs": 20}),
        ({"ema": 0.9, "ema_warmup": "none"}, {"epochs": 20}),
        ({"mixup": 0.2, "mix_off_epoch": 3}, {"epochs": 20}),
        ({"lr_shape": "cosine"}, {"phase.1.epochs": 20}),
        ({}, {"optimizer": "lars"}),
        ({"decoupled_decay": True}, {"phase.2.lr": 1.0}),
    ],
)
def test_a_past_that_would_have_been_another_is_noticed(keys, change):
    recipe = recipe_with({"epochs": 5}, {"epochs": 5}, **keys)
    assert not train_alike(planned(recipe)[:4], planned(recipe.replace(**change))[:4])


def test_every_shortened_recipe_keeps_its_warm_up():
    by_epoch = [name for name in builtin_recipes() if load_recipe(name).idle_epochs]
    assert len(by_epoch) == 7
    for name in by_epoch:
        whole = load_recipe(name)
        for epochs in (1, 3, 10, 30, 60, whole.epochs - 1):
            recipe = load_recipe(name, epochs=epochs)
            rising = rates(plan_epochs(recipe, 1_281_167)[:6])
            assert max(b - a for a, b in itertools.pairwise(rising)) <= 0.51 * recipe.peak_rate
            assert not [each for each in recipe.warnings() if "lr_at" in each]
        assert recipe.lr_at == whole.lr_at == load_recipe(name, epochs=2 * whole.epochs).lr_at
        assert load_recipe(name, {"lr_at": whole.lr_at}, 10).lr_at == whole.lr_at


def test_a_change_to_or_from_nothing_is_said_in_words():
    plain = load_recipe("fine-tune")
    assert plain.replace(stop_at="top1=80").differences(plain) == ["stop_at was top1=80, now none"]
