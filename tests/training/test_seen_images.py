"""No score counts an image that the weights, or those that they came from, have trained on."""

import copy
import shutil

import pytest
import tiny
import torch.nn.functional as F
from noise_pictures import names_in, write_pictures
from ranks import on_ranks
from torch import nn

import fastimagenet as fi
from fastimagenet.data.store.subset import subset

RECIPE = fi.Recipe(
    arch="tiny:resnet", ranks=1, precision="fp32", phases=[{"epochs": 2, "size": 16, "batch": 10, "lr": 0.05}]
)


def packed(folder, train, val, suffix="png"):
    write_pictures(folder / "pictures/train", train, suffix=suffix)
    write_pictures(folder / "pictures/val", val, suffix=suffix)
    return fi.pack(folder / "pictures", folder / "data", 16).root


def train(data, out, keys=None, **arguments):
    """Return the number of images in each validation."""
    counts = []

    class Count(fi.Callback):
        def on_validation(self, run, score):
            counts.append(score.images)

    keys = (keys or {}) | ({"teacher_arch": "tiny:resnet"} if "teacher" in (keys or {}) else {})
    keys = {key: value if isinstance(value, float | int | list) else str(value) for key, value in keys.items()}
    fi.train(data, RECIPE, out, overrides=keys, device="cpu", callbacks=[Count()], **arguments)
    return set(counts)


def evaluate(data, weights):
    return fi.evaluate(data, weights, arch="tiny:resnet", device="cpu")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A run that trained on pictures 0 to 9 of each of three classes."""
    folder = tmp_path_factory.mktemp("first")
    train(packed(folder, range(10), range(10, 14)), folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def overlapping(tmp_path_factory):
    """A store of which `first` has trained on 6 of the 15 validation images."""
    return packed(tmp_path_factory.mktemp("overlapping"), range(20, 30), range(8, 13))


def test_evaluate_gives_the_score_of_the_unseen_images(cli, first, overlapping, tmp_path):
    clean, found = evaluate(packed(tmp_path, [20], range(10, 13)), first), evaluate(overlapping, first)
    assert (found.images, found.left_out, clean.left_out) == (9, 6, 0)
    assert (found.top1, found.per_class, found.loss) == (clean.top1, clean.per_class, pytest.approx(clean.loss))
    assert sorted(found.answers.names) == sorted(clean.answers.names)
    words = ["evaluate", overlapping, "--weights", first, "--arch=tiny:resnet", "--device=cpu"]
    assert "9 images" in (said := cli(*words).ok().out) and "leaving out 6" in said
    assert cli(*words, "--json").json()["left_out"] == 6


@pytest.mark.parametrize("name", ["model.safetensors", "best.safetensors", "checkpoints/*2-step*"])
def test_a_file_keeps_its_images_wherever_it_goes(first, overlapping, tmp_path, name):
    assert evaluate(overlapping, shutil.copy(next(first.glob(name)), tmp_path / "moved.safetensors")).left_out == 6


def test_an_export_keeps_them_and_final_weights_have_no_paths(cli, first, overlapping, tmp_path):
    cli("export", first, "--arch=tiny:resnet", "--out", tmp_path / "export").ok()
    for weights in ("export", "export/model.safetensors", "export/model.pth"):
        assert evaluate(overlapping, tmp_path / weights).left_out == 6
    train(overlapping, tmp_path / "tuned", {"pretrained": first})
    assert bytes(first) not in (tmp_path / "tuned/model.safetensors").read_bytes()


def test_with_no_image_left_there_is_no_score(first, tmp_path):
    seen = packed(tmp_path, [20], range(5))
    with pytest.raises(fi.UserError, match=f"{first} have trained on all the validation images"):
        evaluate(seen, first)
    with pytest.raises(fi.UserError, match="all the held-out images"):
        train(first.parent / "data", tmp_path / "run", {"teacher": first, "holdout": 0.3})
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize("keys", [("pretrained", "teacher"), ("teacher", "pretrained")])
def test_a_chain_of_weights_passes_its_images_on(cli, first, overlapping, tmp_path, keys):
    train(packed(tmp_path, [12, 40, 41, 42], [50]), tmp_path / "second", {keys[0]: first})
    second = shutil.move(tmp_path / "second/model.safetensors", tmp_path / "second.safetensors")
    assert train(overlapping, tmp_path / "third", {keys[1]: second}) == {6}
    assert evaluate(overlapping, tmp_path / "third").left_out == 9
    train(overlapping, tmp_path / "plain")
    summaries = cli("report", tmp_path / "third", tmp_path / "plain", "--json").json()
    assert [(each["left_out"], each["setting"]["verdict"]) for each in summaries] == [(9, "best"), (0, "best")]
    assert "(9 images left out)" in cli("report", tmp_path / "third").ok().out
    entry = ["--dawnbench", tmp_path / "entry", "--author=A", "--email=a@example.org"]
    cli("report", tmp_path / "third", *entry).refused("without 9 images")


class CountImages(fi.Callback):
    def on_validation(self, run, score):
        print(f"rank {run.rank} scored {score.images}")


def test_every_rank_leaves_out_the_images_that_the_first_finds(first, overlapping, tmp_path):
    words = ["train", overlapping, "--schedule", first / "schedule.toml", "--out", tmp_path, "--device=cpu"]
    keys = ["ranks=2", "batch=3", f"pretrained={first}", f"callbacks={__name__}:CountImages"]
    printed = on_ranks(2, *words, *(f"--set={key}" for key in keys)).ok().out
    assert [printed.count(f"rank {rank} scored 9\n") for rank in (0, 1)] == [2, 2]
    assert evaluate(overlapping, tmp_path).left_out == 6


def test_a_run_resumes_on_the_same_images_when_its_pretrained_weights_are_gone(first, overlapping, tmp_path):
    start = shutil.copytree(first, tmp_path / "copy")
    assert train(overlapping, tmp_path / "run", {"pretrained": start}) == {9}
    shutil.rmtree(start)
    for name in ("model.safetensors", "checkpoints/*2-step*"):
        next((tmp_path / "run").glob(name)).unlink()
    assert train(overlapping, tmp_path / "run", {"pretrained": start}) == {9}


@pytest.mark.parametrize("how", ["network", "function", "objective", "state dict", "half"])
def test_weights_from_load_model_bring_their_images(first, overlapping, tmp_path, how):
    loaded = fi.load_model(first, "tiny:resnet").requires_grad_(how != "objective")

    def taught(network, batch):
        return F.cross_entropy(network(batch.images), loaded(batch.images).softmax(1))

    def build(num_classes):
        return nn.Sequential(*fi.load_model(first, "tiny:resnet")[:-1], nn.Linear(16, num_classes))

    (own := tiny.resnet(3)).load_state_dict(loaded.state_dict())
    networks = {"network": loaded, "function": build, "state dict": own, "half": copy.deepcopy(own).half().float()}
    code = {"objective": taught} if how == "objective" else {"network": networks[how]}
    assert train(overlapping, tmp_path / "run", **code) == {9}


@pytest.mark.parametrize(("frozen", "scored"), [(False, 9), (True, 15)])
def test_layers_that_runs_share_pass_images_on_only_if_they_were_trained(first, overlapping, tmp_path, frozen, scored):
    backbone = tiny.resnet(3)[:-1].requires_grad_(not frozen)

    def build(num_classes):
        return nn.Sequential(backbone, nn.Linear(16, num_classes))

    train(first.parent / "data", tmp_path / "one", network=build)
    if frozen:
        fi.load_model(tmp_path / "one", lambda num_classes: copy.deepcopy(build(num_classes)))
    assert train(overlapping, tmp_path / "two", network=build) == {scored}


def test_a_larger_holdout_is_scored_on_the_part_that_the_teacher_held_out_too(first, tmp_path):
    data = first.parent / "data"
    (held,) = train(data, tmp_path / "teacher", {"holdout": 0.3})
    assert subset(fi.pack(first.parent / "pictures", data, 16), holdout=0.6).split("val").images > held
    assert train(data, tmp_path / "student", {"holdout": 0.6, "teacher": tmp_path / "teacher"}) == {held}


@pytest.mark.parametrize("keys", [{}, {"holdout": 0.2}, {"classes": ["a", "b"]}])
def test_a_sets_own_duplicates_always_count(tmp_path, keys):
    data = packed(tmp_path, range(10), range(7, 12), "jpg")
    train(data, tmp_path / "run", keys)
    assert train(data, tmp_path / "tuned", {"pretrained": tmp_path / "run"}) == {15}
    assert [evaluate(data, tmp_path / name).left_out for name in ("run", "tuned")] == [0, 0]


def test_those_duplicates_alone_make_no_held_out_score(tmp_path):
    data = packed(tmp_path, range(10), range(3, 12))
    assert {"a/3.png", "b/4.png", "c/5.png"} <= set(names_in(data, "val"))
    train(data, tmp_path / "run")
    with pytest.raises(fi.UserError, match="all the held-out images"):
        train(data, tmp_path / "tuned", {"pretrained": tmp_path / "run", "holdout": 0.7})


def test_a_set_that_is_packed_again_scores_an_old_run_on_no_training_image(tmp_path):
    pictures = write_pictures(tmp_path / "pictures", range(1, 21))
    before = fi.pack(pictures, tmp_path / "before", 16, val_fraction=0.3)
    train(before, tmp_path / "run", network=tiny.resnet)
    after = fi.pack(write_pictures(pictures, [0]), tmp_path / "after", 16, val_fraction=0.3)
    assert evaluate(after, tmp_path / "run").left_out == 0
    reseeded = fi.pack(pictures, tmp_path / "reseeded", 16, val_fraction=0.3, seed=1)
    seen = set(names_in(before, "train")) & set(names_in(reseeded, "val"))
    assert evaluate(reseeded, tmp_path / "run").left_out == len(seen) > 0
