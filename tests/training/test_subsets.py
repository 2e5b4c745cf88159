"""Runs on a subset of a store, and with balanced sampling."""

import shutil
from collections import Counter

import pytest
import tiny
import torch.nn.functional as F
from ranks import on_ranks
from support import assert_same_run

import fastimagenet as fi
from fastimagenet.data.store.reader import Store
from fastimagenet.data.synthetic import CLASSES
from fastimagenet.distributed.world import World
from fastimagenet.recipe import load_recipe, plan_epochs
from fastimagenet.training.data import RunData, choose_sizes, store_for

CHOSEN = [CLASSES[7], CLASSES[2], CLASSES[4]]
EVERYTHING = {"fraction": 0.8, "sampling": "balanced", "color_jitter": 0.4, "random_erasing": 0.5}


def packed(folders, root, **options):
    fi.pack(folders, root, sizes=[32, "full"], **options)
    return root


@pytest.fixture(scope="module")
def long_tailed(shapes, tmp_path_factory):
    """A store with 1 training image of its first class, 2 of the second, and so on up to 10."""
    root = tmp_path_factory.mktemp("long-tailed")
    for number, folder in enumerate(sorted(shutil.copytree(shapes, root / "source").glob("train/*")), 1):
        for path in sorted(folder.iterdir())[number:]:
            path.unlink()
    return packed(root / "source", root / "data")


def test_a_subset_trains_and_evaluates_as_a_store_of_only_its_classes(shapes, store, recipe, tmp_path):
    for split in ("train", "val"):
        for name in CHOSEN:
            shutil.copytree(shapes / split / name, tmp_path / "source" / split / name)
    own = packed(tmp_path / "source", tmp_path / "data")
    expected = fi.train(own, recipe, tmp_path / "repacked", device="cpu")
    result = fi.train(store, recipe, tmp_path / "subset", overrides={"classes": sorted(CHOSEN)}, device="cpu")
    assert [row[2:] for row in result.history] == [row[2:] for row in expected.history]
    scores = [
        fi.evaluate(data, tmp_path / run, arch="tiny:resnet", device="cpu")
        for data, run in ((own, "repacked"), (store, "subset"), (own, "subset"))
    ]
    assert scores[0] == scores[1] == scores[2]  # the loss too, so the weights are the same
    assert (scores[1].images, scores[1].top1) == (9, pytest.approx(result.top1))
    with pytest.raises(fi.UserError, match="which the weights do not name"):
        fi.evaluate(store, tmp_path / "repacked", arch="tiny:resnet", device="cpu")


def test_labels_follow_the_listed_classes_and_indices_the_whole_store(store, recipe, tmp_path):
    seen, scores = set(), []

    def objective(network, batch):
        seen.update(zip(batch.indices.tolist(), batch.labels.tolist(), strict=True))
        return F.cross_entropy(network(batch.images), batch.targets)

    class Watch(fi.Callback):
        def on_start(self, run):
            seen.clear()  # of the preflight's noise

        def on_validation(self, run, score):
            scores.append(score)

    overrides = {"classes": CHOSEN, "fraction": 0.5}
    fi.train(store, recipe, tmp_path, overrides=overrides, objective=objective, callbacks=[Watch()], device="cpu")
    assert Counter(label for _, label in seen) == {0: 5, 1: 5, 2: 5}
    assert all(Store(store).name_of("train", index).split("/")[1] == CHOSEN[label] for index, label in seen)
    score = fi.evaluate(store, tmp_path, arch="tiny:resnet", device="cpu")
    assert (score.per_class, score.loss) == (scores[-1].per_class, pytest.approx(scores[-1].loss))
    with pytest.raises(fi.UserError, match=r"fraction was 0.5, now 1"):
        fi.train(store, recipe, tmp_path, overrides={"classes": CHOSEN}, objective=objective, device="cpu")


def test_balanced_epochs_keep_their_length_and_are_the_same_on_any_number_of_ranks(long_tailed, recipe):
    chosen = load_recipe(recipe, {"sampling": "balanced", "batch": 1, "color_jitter": 0.4, "random_erasing": 1})
    store = store_for(long_tailed, chosen, None)
    sizes, epochs = choose_sizes(store, chosen), plan_epochs(chosen, 55)

    def drawn(epoch, ranks):
        plans = [
            plan
            for rank in range(ranks)
            for plan in RunData(store, sizes, chosen, 0, World("cpu", rank, ranks)).plans([epoch], 0)
            if plan.place.split == "train"
        ]
        assert all(plan.jitter.any() and plan.erased.any() for plan in plans)
        return [int(plan.indices[0]) for plan in sorted(plans, key=lambda plan: plan.place)]

    first, second = drawn(epochs[0], 1), drawn(epochs[1], 1)
    assert first != second and len(first) == 56
    assert drawn(epochs[0], 2) == drawn(epochs[0], 4) == first
    counts = Counter(store.labels("train")[first[:55]].tolist())
    assert len(counts) == 10 and set(counts.values()) <= {4, 5, 6, 7}


def test_it_all_resumes_exactly(long_tailed, recipe, tmp_path):
    class Crash(fi.Callback):
        def on_step(self, run):
            if run.step == 1 and crashing:
                raise KeyError

    def train(out):
        overrides = {"classes": CLASSES[:0:-1], **EVERYTHING, "epochs": 1}
        options = {"network": tiny.resnet, "callbacks": [Crash()], "checkpoint_minutes": 0, "device": "cpu"}
        fi.train(long_tailed, recipe, tmp_path / out, overrides=overrides, **options)
        return tmp_path / out

    crashing = True
    with pytest.raises(KeyError):
        train("resumed")
    crashing = False
    assert_same_run(train("resumed"), train("unbroken"))


@pytest.mark.lengthy
def test_a_run_on_two_processes_has_the_accuracies_of_one(long_tailed, recipe, tmp_path):
    overrides = {"classes": CLASSES[:0:-1], **EVERYTHING}
    words = [word for key, value in overrides.items() for word in ("--set", f"{key}={value!r}")]
    on_ranks(2, "train", long_tailed, "--schedule", recipe, "--out", tmp_path / "2", "--device", "cpu", *words).ok()
    fi.train(long_tailed, recipe, tmp_path / "1", overrides=overrides, device="cpu")
    one, two = (fi.evaluate(long_tailed, tmp_path / run, arch="tiny:resnet", device="cpu") for run in "12")
    assert (two.top1, two.loss) == (one.top1, pytest.approx(one.loss, rel=1e-4))


def test_an_unknown_class_is_refused_before_the_run_folder_is_made(cli, store, recipe, tmp_path):
    outcome = cli("train", store, "--schedule", recipe, "--out", tmp_path / "run", "--set", 'classes=["dog", "cat"]')
    outcome.refused("no class 'dog', 'cat'", CLASSES[0])
    assert not (tmp_path / "run").exists()
