"""`Recipe` as Python builds and changes it, and the keys that hold text and tables."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastimagenet import Recipe
from fastimagenet.recipe import RecipeError, dump_recipe, load_recipe, override_warnings, parse_recipe

PHASE = {"epochs": 2, "size": 64, "batch": 32, "lr": 0.1}
TOML = "[[phase]]\nepochs = 2\nsize = 64\nbatch = 32\nlr = 0.1\n"


def test_python_gives_the_recipe_that_the_file_gives():
    recipe = Recipe(arch="resnet18", ema=np.float32(0.5), phases=(PHASE, {"size": (64, 96), "lr": np.array([0.1, 0])}))
    assert recipe == parse_recipe(f"arch = 'resnet18'\nema = 0.5\n{TOML}[[phase]]\nsize = [64, 96]\nlr = [0.1, 0]\n")
    assert recipe == Recipe(**dict(recipe)) == Recipe.model_validate(recipe.model_dump())
    assert recipe == pickle.loads(pickle.dumps(recipe))


def test_replace_changes_a_copy():
    recipe = Recipe.load("imagenette-cpu")
    changed = recipe.replace(pretrained=Path("a/b"), batch=np.int64(8), lr_steps=(1, 2), epochs=12)
    assert (changed.pretrained, changed.lr_steps, changed.epochs) == ("a/b", (2, 4), 12)
    assert {phase.batch for phase in changed.phases} == {8}
    assert recipe.replace(phases=[PHASE]).phases == Recipe(phases=[PHASE]).phases
    assert recipe == load_recipe("imagenette-cpu")


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"phases": []}, "list"),
        ({"phases": [PHASE, {"batch": 0}]}, "phase 2: batch cannot be 0"),
        ({"phases": [PHASE | {"ema": 0.5}]}, "Move it out of the phases"),
        ({"warmup_epochs": 2}, "Make it fewer"),
        ({"drop_path_rate": 0.1}, "Did you mean 'drop_path'"),
        ({"zoom_share": 0.9}, r"unknown key 'zoom_share'\. The keys here are"),
        ({"optimizer": "adam"}, "torch:NAME"),
        ({"optimizer_options": {"eps": 1}}, "keys of the recipe itself"),
        ({"optimizer": "torch:Adam", "optimizer_options": {"weight_decay": 0}}, "the recipe's own weight_decay"),
        ({"arch_options": {"act_layer": print}}, "only numbers, text"),
        ({"arch_options": {"rate": None}}, "only numbers, text"),
        ({"mean": [0, 0, 0]}, "Give both"),
        ({"classes": "absent.txt"}, "cannot read the classes in absent.txt"),
        ({"classes": ["a", "a"]}, "more than once"),
    ],
)
def test_bad_keys_are_refused_in_pythons_terms(keys, phrase):
    for build in (lambda: Recipe(**{"phases": [PHASE]} | keys), lambda: Recipe(phases=[PHASE]).replace(**keys)):
        with pytest.raises(RecipeError, match=phrase) as refusal:
            build()
        assert "--set" not in str(refusal.value)
        assert "[[phase]]" not in str(refusal.value)


def test_warnings_about_a_dict_do_not_speak_of_the_command_line():
    warnings = [each for keys in ({"lr": 0.5, "epochs": 2}, {"batch": 7}) for each in override_warnings("demo", keys)]
    assert len(warnings) == 3
    assert "--" not in "".join(warnings)


words = st.lists(st.text(min_size=1), max_size=3, unique=True)
values = st.recursive(
    st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
tables = st.dictionaries(st.text(), values, max_size=3)


@settings(max_examples=20)
@given(words, words, tables, tables, st.none() | st.floats(0, 0.9))
def test_a_dump_reads_back_whatever_the_keys_hold(classes, freeze, arch_options, optimizer_options, drop_path):
    keys = {"classes": classes, "freeze": freeze, "drop_path": drop_path, "mean": (0, 1e-9, 1), "std": (1, 2, 3)}
    keys |= {"arch_options": arch_options, "optimizer_options": {"options": optimizer_options}}
    recipe = Recipe(optimizer="torch:Adam", patience=3, phases=[PHASE], **keys)
    assert parse_recipe(dump_recipe(recipe)) == recipe


def test_a_released_recipe_is_dumped_as_it_was():
    released = (Path(__file__).parents[1] / "format-1/run/schedule.toml").read_text()
    assert released.endswith(dump_recipe(parse_recipe(released)))


def test_a_file_of_classes_is_beside_its_recipe_or_where_the_command_runs(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.toml").write_text(f"classes = 'few.txt'\n{TOML}")
    (tmp_path / "recipes/few.txt").write_text('n01 tench, Tinca\r\n\n  "sea lion" a seal\nn03\n', "utf-8-sig")
    (tmp_path / "few.txt").write_text("other")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Recipe.load("~/recipes/mine.toml").classes == ("n01", "sea lion", "n03")
    assert load_recipe("recipes/mine.toml", ["classes=few.txt"]).classes == ("other",)


def test_set_reaches_into_a_table_and_takes_lists_without_quotes():
    keys = ["arch_options.depth=2", "arch_options.act_layer=gelu", "freeze=[conv1, bn1]", "callbacks=mine:Watch"]
    recipe = parse_recipe(f"arch_options = {{depth = 1, width = 3}}\n{TOML}", overrides=keys)
    assert recipe.arch_options == {"depth": 2, "width": 3, "act_layer": "gelu"}
    assert (recipe.freeze, recipe.callbacks) == (("conv1", "bn1"), ("mine:Watch",))
