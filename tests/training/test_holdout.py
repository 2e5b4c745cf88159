"""The recipe's `holdout`."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from noise_pictures import names_in

import fastimagenet as fi
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset
from fastimagenet.runs.locate import sizes_to_read

KEYS = {"arch": "tiny:resnet", "ranks": 1, "precision": "fp32", "holdout": 0.3}
PHASE = {"epochs": 3, "size": 16, "source": 32, "batch": 10, "lr": 0.1}


@given(st.floats(0.06, 0.99), st.floats(0.01, 1))
def test_held_out_images_are_a_share_of_each_class_and_never_trained_on(store, holdout, fraction):
    whole = Store(store)
    parted, thinned = subset(whole, holdout=holdout), subset(whole, whole.classes[:3], fraction, holdout)
    held, rest = names_in(parted, "val"), names_in(parted, "train")
    assert sorted(held + rest) == sorted(names_in(whole, "train"))
    assert set(names_in(thinned, "train")) <= set(rest)
    assert names_in(thinned, "val") == [held[n] for n in np.flatnonzero(parted.labels("val") < 3)]
    assert set(parted.labels("val")) == set(parted.labels("train")) == set(range(10))
    by_position = subset(whole, holdout=holdout, holdout_by="position")
    (count,) = set(Counter(by_position.labels("val")).values())
    assert abs(count - min(10 * holdout, 9)) <= 0.5 + 1e-9


@pytest.mark.parametrize("loader", ["cpu", "resident"])
def test_the_score_is_that_of_the_held_out_images_and_validation_is_not_read(shapes, tmp_path, device, loader):
    data = fi.pack(shapes, tmp_path / "data", sizes=[32], val_sizes=["full"], encoding="raw").root
    shutil.rmtree(data / "val")
    recipe = fi.Recipe(**KEYS, phases=[PHASE | {"val_source": "full"}])
    assert sizes_to_read(Store(data), recipe, None) == {"train": [32, 32], "val": []}
    scores = []

    class Keep(fi.Callback):
        def on_validation(self, run, score):
            scores.append(score)

    fi.train(data, recipe, tmp_path / "run", device=device, loader=loader, callbacks=[Keep()], seed=3)
    held = subset(Store(data), holdout=0.3)
    for name in names_in(held, "val"):
        parts = name.split("/")[-2:]
        tmp_path.joinpath("held/val", parts[0]).mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes.joinpath("train", *parts), tmp_path.joinpath("held/val", *parts))
    fi.pack(tmp_path / "held", tmp_path / "apart", sizes=[32], val_encoding="raw")
    apart = fi.evaluate(tmp_path / "apart", tmp_path / "run", arch="tiny:resnet", device=device)
    assert (scores[-1].images, scores[-1].per_class) == (apart.images, apart.per_class)
    assert scores[-1].loss == pytest.approx(apart.loss, rel=1e-3)
    assert (tmp_path / "run/log.tsv").read_text().splitlines()[0].endswith("\theldOut")


def test_evaluate_scores_the_validation_split(store, tmp_path):
    fi.train(store, fi.Recipe(**KEYS | {"holdout": 0.2}, phases=[PHASE]), tmp_path, device="cpu")
    assert fi.evaluate(store, tmp_path, arch="tiny:resnet", device="cpu").images == 30
    with pytest.raises(fi.UserError, match=r"holdout was 0\.2"):
        fi.train(store, fi.Recipe(**KEYS | {"holdout": 0}, phases=[PHASE]), tmp_path, device="cpu")


def test_a_store_needs_no_validation_split(shapes, tmp_path):
    data = fi.pack(shapes / "train", tmp_path / "data", sizes=[32])
    assert list(data.manifest.splits) == ["train"]
    assert len(fi.train(data, fi.Recipe(**KEYS, phases=[PHASE]), tmp_path / "run", device="cpu").history) == 3


def test_a_checkpoint_is_not_continued_under_another_holdout(quick_train, tmp_path):
    quick_train("tuned", {"holdout": 0.2})
    with pytest.raises(fi.UserError, match=r"Add --set holdout=0\.2"):
        quick_train(continue_from=min(tmp_path.glob("tuned/checkpoints/*")))
