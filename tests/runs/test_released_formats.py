"""tests/format-1 and tests/format-2 hold stores and runs as released versions wrote them. Never regenerate them."""

import json
import shutil
import tomllib
from functools import partial

import pytest
import torch
from noise_pictures import names_in, write_pictures
from safetensors.torch import load_file
from support import ROOT

import fastimagenet as fi
from fastimagenet import Loader
from fastimagenet.data.store.reader import Store
from fastimagenet.recipe.recipe import builtin_recipes, earlier_versions
from fastimagenet.utils.checksums import checksum_of

STORE, RUN = ROOT / "tests/format-1/store", ROOT / "tests/format-1/run"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RUN, tmp_path / "run")


def test_the_store_opens_whole(cli, tmp_path):
    store = shutil.copytree(STORE, tmp_path / "store")
    info = cli("prep", "info", store, "--json").json()
    assert (info["splits"], info["sizes"], len(info["classes"])) == ({"train": 20, "val": 10}, [16], 10)
    cli("prep", "verify", store).ok()
    with Loader(store, "val", size=14, batch=10) as loader:
        assert [labels.tolist() for _, labels in loader] == [list(range(10))]


def test_the_run_reads_and_scores_as_it_did(cli, run):
    assert cli("report", run, "--json").json()[0]["best_top5"] == 80
    score = cli("evaluate", STORE, "--weights", run, "--arch", "tiny:resnet", "--device", "cpu", "--json").json()
    assert (score["top1"], score["top5"]) == (20, 80)
    assert "already finished" in cli("train", STORE, "--schedule", run / "schedule.toml", "--out", run).ok().err


def test_the_checkpoint_resumes_to_the_weights_that_it_led_to(cli, run):
    (run / "model.safetensors").unlink()
    (run / "checkpoints/epoch-00003-step-0000000.safetensors").unlink()
    resumed = cli("train", STORE, "--schedule", RUN / "schedule.toml", "--out", run, "--device", "cpu").ok()
    assert "Resuming at epoch 2" in resumed.err
    torch.testing.assert_close(load_file(run / "model.safetensors"), load_file(RUN / "model.safetensors"))


@pytest.fixture
def held_out(tmp_path, monkeypatch):
    """A store that 5dcc0d1 split with --val-fraction 0.3, its pictures, and its run with holdout = 0.3 and seed 1."""
    shutil.copytree(ROOT / "tests/format-2/held-out", tmp_path, dirs_exist_ok=True)
    write_pictures(tmp_path / "pictures", range(10))
    monkeypatch.syspath_prepend(ROOT / "tests/format-2/held-out")
    return tmp_path


def resume(cli, folder, store):
    expected = load_file(ROOT / "tests/format-2/held-out/run/model.safetensors")
    for name in ("model.safetensors", "checkpoints/epoch-00003-step-0000000.safetensors"):
        (folder / "run" / name).unlink()
    words = ["--schedule", folder / "run/schedule.toml", "--out", folder / "run", "--seed=1", "--device=cpu"]
    assert "Resuming at epoch 2" in cli("train", store, *words).ok().err
    torch.testing.assert_close(load_file(folder / "run/model.safetensors"), expected)


def test_a_store_grows_and_its_run_resumes_with_the_splits_that_they_had(cli, held_out):
    before = names_in(held_out / "store", "val")
    cli("prep", "resize-imagenet", held_out / "pictures", held_out / "store", "--sizes=12").ok()
    assert (Store(held_out / "store").split("val").sizes, names_in(held_out / "store", "val")) == ([8, 12], before)
    for _ in range(2):
        resume(cli, held_out, held_out / "store")


def test_weights_without_a_record_are_scored_only_where_that_is_safe(cli, held_out):
    def evaluate(data, weights):
        return cli("evaluate", data, "--weights", weights, "--arch=released_net:build", "--device=cpu", "--json")

    alone = shutil.copy(held_out / "run/model.safetensors", held_out)
    again = fi.pack(held_out / "pictures", held_out / "again", 8, val_fraction=0.3).root
    for weights in (held_out / "run", alone):
        assert evaluate(held_out / "store", weights).json()["images"] == 9
        evaluate(again, weights).refused(weights, "did not record the images", "the store that it was trained on")
    new = fi.pack(write_pictures(held_out / "new", range(50, 54)), held_out / "all", 8, val_fraction=1).root
    assert evaluate(new, alone).json()["images"] == 12


def test_a_run_without_a_record_is_continued_and_fine_tuned_on_its_own_split(cli, held_out):
    train = partial(fi.train, held_out / "store", held_out / "run/schedule.toml", device="cpu")
    result = train(held_out / "longer", epochs=4, continue_from=max(held_out.glob("run/checkpoints/*")))
    train(held_out / "tuned", overrides={"pretrained": str(held_out / "run"), "holdout": 0.6})
    longer, tuned = cli("report", held_out / "longer", held_out / "tuned", "--json").json()
    assert (len(result.history), longer["seed"], longer["left_out"], tuned["left_out"]) == (4, 1, 0, 6)


def test_weights_with_a_record_know_their_images_in_a_store_without_digests(held_out):
    fi.pack(held_out / "pictures", held_out / "again", 8, val_fraction=0.3)
    fi.train(held_out / "again", held_out / "run/schedule.toml", held_out / "new", overrides={"holdout": 0})
    seen = set(names_in(held_out / "again", "train")) & set(names_in(held_out / "store", "val"))
    assert fi.evaluate(held_out / "store", held_out / "new", arch="released_net:build").left_out == len(seen) > 0


@pytest.mark.parametrize("name", ["swin-t", "mlperf-4.0", "fast-resnet50", "faster-resnet50"])
def test_a_run_resumes_with_the_built_in_recipe_that_it_began_with(cli, store, tmp_path, name):
    small = ["arch=tiny:dropping", "ranks=1", "batch=50", "size=16", "val_size=16", "source=16", "val_source=16"]
    words = [
        store,
        "--out",
        tmp_path,
        "--epochs=4",
        "--device=cpu",
        *(f"--set={each}" for each in [*small, "precision=fp32"]),
    ]
    cli("train", "--schedule", ROOT / "schedules/earlier" / name / "1.toml", *words).ok()
    expected = (tmp_path / "model.safetensors").read_bytes()
    for path in (tmp_path / "model.safetensors", max(tmp_path.glob("checkpoints/*"))):
        path.unlink()
    assert "keeps its own recipe" in cli("train", "--schedule", name, *words).ok().err
    assert (tmp_path / "model.safetensors").read_bytes() == expected
    cli("train", "--schedule", name, *words, "--set=mixup=0.3").refused("mixup was")


def test_no_built_in_recipe_changes_without_keeping_its_released_version():
    released = json.loads((ROOT / "tests/released-recipes.json").read_text())
    for name, digests in released.items():
        kept = {
            checksum_of(tomllib.loads(path.read_text())) for path in [builtin_recipes()[name], *earlier_versions(name)]
        }
        assert set(digests) <= kept, f"Put the released {name} into schedules/earlier/{name}/."
