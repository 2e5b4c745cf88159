"""A run is held to the record of its inputs, and runs are compared by it."""

import json
import shutil
import sys
import threading
from functools import partial

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from noise_pictures import write_pictures
from safetensors.torch import load_file
from support import rows_of, run
from torchvision.transforms import v2

import fastimagenet as fi
from fastimagenet.storage.s3 import S3Prefix

RECIPE = fi.Recipe(
    arch="tiny:resnet", ranks=1, precision="fp32", phases=[{"epochs": 2, "size": 16, "batch": 12, "lr": 0.05}]
)
LOSS = """
def helper(logits):
    return logits.{measure}().mean()  # {comment}

def loss(network, batch):
    return torch.nn.functional.cross_entropy(logits := network(batch.images), batch.targets) + WEIGHT * helper(logits)
"""


class Crash(fi.Callback):
    def on_epoch_start(self, run):
        if run.epoch == 1:
            raise InterruptedError


def stop(train, *arguments, **more):
    with pytest.raises(InterruptedError):
        train(*arguments, **more, callbacks=[Crash()])


def in_a_notebook(measure="abs", weight=0.1, comment=""):
    exec(LOSS.format(measure=measure, comment=comment), names := {"__name__": "__main__", "torch": torch})
    names["WEIGHT"] = weight
    return names["loss"]


def drawn(seed):
    torch.manual_seed(seed)
    return tiny.resnet(3)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Two stores with the same classes, and two runs on the first that differ in their seeds."""
    folder = tmp_path_factory.mktemp("world")
    for number in (0, 1):
        write_pictures(folder / f"set{number}/train", range(20 * number, 20 * number + 8))
        write_pictures(folder / f"set{number}/val", range(20 * number + 8, 20 * number + 16))
        fi.pack(folder / f"set{number}", folder / f"data{number}", 16)
        fi.train(folder / "data0", RECIPE, folder / f"seed{number}", seed=number, device="cpu")
    return folder


@pytest.fixture
def train(world, tmp_path):
    def train(name="run", data="data0", **arguments):
        return fi.train(world / data, RECIPE, tmp_path / name, device="cpu", **arguments)

    return train


# Each input that can change: what a refusal has to name, and whether it changes the result.
INPUTS = {
    "data": "different data set",
    "seed": "different seed",
    "lr": "lr was",
    "teacher": r"teacher\.safetensors \(teacher\)",
    "pretrained": r"start\.safetensors \(pretrained\)",
    "transform": r"its settings \(augment",
    "angle": r"its settings \(augment",
    "helper": "the code of helper",
    "constant": "the value of WEIGHT",
    "network": r"the initial weights \(network",
    "file in a function": r"the weights that it brings \(network",
    "optimizer": r"its settings \(optimizer",
    "comment": None,
    "workers": None,
}
# Those that can stand in one run.
TOGETHER = [
    ["data", "seed", "lr", "teacher", "pretrained", "transform", "angle", "workers"],
    ["helper", "constant", "comment", "network", "optimizer"],
    ["file in a function", "seed", "helper"],
]


def call_with(world, folder, group, values):
    """Write the files for these `values`, each 0 or 1, and return the arguments of `train`."""
    value = dict.fromkeys(INPUTS, 0) | values
    for name, key in (("teacher", "teacher"), ("start", "pretrained"), ("backbone", "file in a function")):
        shutil.copy(world / f"seed{value[key]}/model.safetensors", folder / f"{name}.safetensors")

    def build(num_classes, file=folder / "backbone.safetensors"):
        (network := tiny.resnet(num_classes)).load_state_dict(load_file(file))
        return network

    keys = {"lr": 0.05 + value["lr"] / 10}
    arguments = {"seed": value["seed"], "workers": 1 + value["workers"], "overrides": keys, "device": "cpu"}
    if "teacher" in group:
        keys |= {"teacher": str(folder / "teacher.safetensors"), "teacher_arch": "tiny:resnet"}
        keys |= {"pretrained": str(folder / "start.safetensors")}
        flip = (v2.RandomHorizontalFlip, v2.RandomVerticalFlip)[value["transform"]]
        arguments["augment"] = v2.Compose([flip(), v2.RandomRotation(10 + value["angle"])])
    else:
        objective = in_a_notebook(("abs", "square")[value["helper"]], 0.1 + value["constant"], value["comment"])
        optimizer = partial(torch.optim.RMSprop, alpha=0.9 - value["optimizer"] / 10)
        network = drawn(value["network"]) if "network" in group else build
        arguments |= {"objective": objective, "optimizer": optimizer, "network": network}
    return partial(fi.train, world / f"data{value['data']}", RECIPE, **arguments)


@pytest.mark.parametrize(("group", "changed"), [(n, each) for n, group in enumerate(TOGETHER) for each in group])
@settings(max_examples=2)
@given(finished=st.booleans(), data=st.data())
def test_a_changed_input_is_refused_by_name_or_gives_a_fresh_runs_result(
    world, tmp_path_factory, group, changed, finished, data
):
    folder, group = tmp_path_factory.mktemp("changed"), TOGETHER[group]
    values = data.draw(st.fixed_dictionaries(dict.fromkeys(group, st.integers(0, 1))))
    begin = call_with(world, folder, group, values)
    begin(folder / "run") if finished else stop(begin, folder / "run")
    other = values | {changed: 1 - values[changed]}
    if INPUTS[changed]:
        with pytest.raises(fi.UserError, match=INPUTS[changed]):
            call_with(world, folder, group, other)(folder / "run")
    for name in ("run", "fresh"):
        call_with(world, folder, group, values if INPUTS[changed] else other)(folder / name)
    assert (folder / "run/model.safetensors").read_bytes() == (folder / "fresh/model.safetensors").read_bytes()


def test_a_refusal_gives_a_way_on(train, tmp_path):
    stop(train, objective=in_a_notebook())
    with pytest.raises(fi.UserError, match="--continue-from") as refusal:
        train(objective=in_a_notebook("square"))
    checkpoint = str(refusal.value).rpartition(" ")[2]
    assert len(train("other", objective=in_a_notebook("square"), continue_from=checkpoint).history) == 2


def test_code_may_be_mended_until_there_is_a_checkpoint(train, tmp_path):
    class CrashAtOnce(fi.Callback):
        def on_step(self, run):
            raise InterruptedError

    with pytest.raises(InterruptedError):
        train(objective=in_a_notebook(), callbacks=[CrashAtOnce()])
    train(objective=in_a_notebook("square"))
    with pytest.raises(fi.UserError, match="helper"):
        train(objective=in_a_notebook())


def test_what_a_run_does_to_its_objects_is_no_change(train):
    calls, backbone = [], drawn(0)[:-1]

    def counting(network, batch):
        calls.append(len(batch.labels))
        return network(batch.images).square().mean()

    def build(num_classes):
        return torch.nn.Sequential(backbone, torch.nn.Linear(16, num_classes))

    stop(train, objective=counting, network=build)
    assert train(objective=counting, network=build) == train(objective=counting, network=build)


def test_what_one_run_left_hides_no_change_from_another(train):
    objective = in_a_notebook(weight=0.0)

    class Ramp(fi.Callback):
        def on_step(self, run):
            objective.__globals__["WEIGHT"] = 0.9

    train("ramped", objective=objective, callbacks=[Ramp()])
    train(objective=in_a_notebook(weight=0.0))
    with pytest.raises(fi.UserError, match="the value of WEIGHT"):
        train(objective=objective)


def test_a_value_that_a_program_sets_in_a_named_module_is_a_change(train, tmp_path, monkeypatch):
    (tmp_path / "settable.py").write_text("import torch\nWEIGHT = 0.1" + LOSS.format(measure="abs", comment=""))
    monkeypatch.syspath_prepend(tmp_path)
    train(overrides={"objective": "settable:loss"})
    sys.modules["settable"].WEIGHT = 0.9
    with pytest.raises(fi.UserError, match="the value of WEIGHT"):
        train(overrides={"objective": "settable:loss"})


def test_seeds_that_share_an_objective_in_half_precision_are_one_setting(cli, train, tmp_path):
    class Taught(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher = tiny.resnet(3).requires_grad_(False)

        def forward(self, network, batch):
            return (network(batch.images) - self.teacher(batch.images)).float().square().mean()

    objective = Taught()
    for seed in (0, 1):
        train(f"runs/{seed}", seed=seed, objective=objective, overrides={"precision": "bf16"}, half_on_cpu=True)
    assert settings_in(cli, tmp_path / "runs") == [(1, [0, 1])] * 2


def test_a_launch_asks_the_record_before_it_starts_anything(cli, train, world, tmp_path):
    start = shutil.copy(world / "seed0/model.safetensors", tmp_path)
    train(overrides={"pretrained": start})
    words = ["launch", "one-machine", "--procs=1", "--dry-run", world / "data0", f"--set=pretrained={start}"]
    words += ["--schedule", world / "seed0/schedule.toml"]
    cli(*words, "--out", tmp_path / "run").ok()
    cli(*words, "--out", tmp_path / "new", "--set=holdout=0.3").refused("trained on all the held-out images")
    shutil.copy(world / "seed1/model.safetensors", start)
    cli(*words, "--out", tmp_path / "run").refused(f"{start} (pretrained)")


def test_weights_on_s3_are_fetched_once_and_compared(train, world, bucket, monkeypatch):
    fetched, download = [], S3Prefix.download
    monkeypatch.setattr(S3Prefix, "download", lambda *given: (fetched.append(given[1]), download(*given)))
    keys = {"teacher": "s3://mine/teacher.safetensors", "teacher_arch": "tiny:resnet"}
    bucket.upload_file(str(world / "seed0/model.safetensors"), "teacher.safetensors")
    train(overrides=keys)
    assert fetched == ["teacher.safetensors"]
    bucket.upload_file(str(world / "seed1/model.safetensors"), "teacher.safetensors")
    with pytest.raises(fi.UserError, match=r"s3://mine/teacher\.safetensors \(teacher\)"):
        train(overrides=keys)


@pytest.mark.lengthy
def test_an_unseeded_script_resumes_unless_it_loads_other_weights(world, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, tiny, fastimagenet as fi\n"
        "from safetensors.torch import load_file\n"
        "network = tiny.resnet(3)\n"
        "network.load_state_dict({k: v for k, v in load_file(sys.argv[1]).items() if k[0] != '7'}, strict=False)\n"
        f"fi.train({str(world / 'data0')!r}, {str(world / 'seed0/schedule.toml')!r}, 'run', network=network)\n"
    )
    start = partial(run, sys.executable, script, cwd=tmp_path)
    start(world / "seed0/model.safetensors").ok()
    (tmp_path / "run/model.safetensors").unlink()
    assert "the weights that it brings (network" in start(world / "seed1/model.safetensors").err
    assert "Resuming" in start(world / "seed0/model.safetensors").ok().err


def settings_in(cli, *runs):
    return [(each["setting"]["number"], each["setting"]["seeds"]) for each in cli("report", *runs, "--json").json()]


def test_teachers_are_told_apart_by_content_and_not_by_path(cli, train, world, tmp_path):
    for seed, (source, name) in enumerate([("seed0", "teacher"), ("seed1", "teacher"), ("seed0", "moved")]):
        file = shutil.copy(world / source / "model.safetensors", tmp_path / f"{name}.safetensors")
        train(f"runs/{seed}", seed=seed, overrides={"teacher": str(file), "teacher_arch": "tiny:resnet"})
    assert [seeds for _, seeds in settings_in(cli, tmp_path / "runs")] == [[0, 2], [1], [0, 2]]
    assert "teacher's file" in cli("report", tmp_path / "runs").ok().out
    record = json.loads((tmp_path / "runs/0/run.json").read_text())["weights"]["teacher"]
    assert record["name"] == str(tmp_path / "teacher.safetensors")


def test_a_run_keeps_the_record_of_the_runs_that_it_read(train, world, tmp_path):
    train("second", overrides={"pretrained": str(world / "seed1")})
    train("third", overrides={"pretrained": str(tmp_path / "second/best.safetensors")})
    second = json.loads((tmp_path / "third/run.json").read_text())["weights"]["pretrained"]["inputs"]
    assert second["weights"]["pretrained"]["inputs"]["seed"] == 1


def test_continued_runs_keep_their_seeds_and_are_compared_by_lineage(cli, train, world, tmp_path):
    def go_on(name, parent, epoch=2, **more):
        file = shutil.copy(next(world.glob(f"{parent}/checkpoints/*{epoch}-step*")), tmp_path / f"{name}.safetensors")
        return train(f"runs/{name}", continue_from=file, epochs=3, **more)

    for name, parent in (("a", "seed0"), ("b", "seed1"), ("c", "seed1")):
        go_on(name, parent)
    go_on("d", "seed1", seed=5)
    go_on("e", "seed1", seed=6)
    go_on("f", "seed1", epoch=1)
    found = settings_in(cli, tmp_path / "runs")
    assert [seeds for _, seeds in found] == [[0, 1], [0, 1], [0, 1], [5], [6], [1]]
    assert len({number for number, _ in found}) == 4
    assert go_on("b", "seed1").history == train("runs/b", epochs=3).history
    with pytest.raises(fi.UserError, match=r"b\.safetensors \(continue_from\)"):
        go_on("b", "seed0")


def test_a_continued_run_has_one_best(cli, train, world, tmp_path):
    def unlearn(network, batch):
        return -network(batch.images)[:, 0].mean()

    parent = train("parent", seed=3, epochs=6)
    result = train(continue_from=max(tmp_path.glob("parent/checkpoints/*")), epochs=8, objective=unlearn)
    assert parent.best_top1 > result.best_top1
    assert cli("report", tmp_path / "run", "--json").json()[0]["best_top1"] == pytest.approx(result.best_top1, abs=1e-3)
    best = fi.evaluate(world / "data0", tmp_path / "run/best.safetensors", arch="tiny:resnet", device="cpu")
    assert best.top1 == result.best_top1


@pytest.mark.parametrize(("data", "epochs"), [("data0", [0, 1, 2]), ("data1", [2])])
def test_a_table_goes_on_only_for_the_same_validation_images(train, world, tmp_path, data, epochs):
    result = train(data=data, continue_from=max(world.glob("seed1/checkpoints/*")), epochs=3)
    assert [row.epoch for row in result.history] == [row.epoch for row in rows_of(tmp_path / "run")] == epochs


def test_a_second_thread_is_refused_and_leaves_the_first_alone(train, tmp_path):
    refusals = []

    def second():
        with pytest.raises(fi.UserError, match="Another thread is training in this process") as refusal:
            train("second")
        refusals.append(refusal)

    class StartAnother(fi.Callback):
        def on_step(self, run):
            (thread := threading.Thread(target=second)).start()
            thread.join()

    train(callbacks=[StartAnother()])
    train("alone")
    assert len(refusals) == 4
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "alone/model.safetensors").read_bytes()


@pytest.mark.parametrize("keys", [{}, {"stop_at": "top5=50"}])
def test_a_run_that_was_copied_without_its_weights_is_finished(cli, train, tmp_path, keys):
    result = train(overrides=keys)
    shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    (summary,) = cli("report", tmp_path / "copy", "--json").json()
    assert (summary["finished"], summary["final_top1"]) == (True, pytest.approx(result.top1, abs=1e-3))
    assert summary["epochs"] == 2 - len(keys)
