import os
import shutil

import pytest
import torch
import torchvision
from PIL import Image
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from support import rows_of

from fastimagenet.data.store.reader import Store
from fastimagenet.data.synthetic import CLASSES

OURS = ("--arch", "tiny:resnet", "--device", "cpu", "--json")


@pytest.fixture(scope="module")
def trained(store, recipe, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    on_ranks(1, "train", store, "--schedule", recipe, "--out", run, "--set", "epochs=5", "--device", "cpu").ok()
    return run


@pytest.fixture(scope="module")
def final(trained):
    row = rows_of(trained)[-1]
    assert row.top1 > 15  # or wrong labels could score as well
    return pytest.approx({"images": 30, "top1": row.top1, "top5": row.top5}, abs=1e-3)


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_a_run_scores_its_last_row_on_any_number_of_processes(store, trained, final, processes):
    assert on_ranks(processes, "evaluate", store, "--weights", trained, "--batch", 16, *OURS).json() == final


def test_weights_in_every_form(cli, store, trained, final, tmp_path):
    unfinished = shutil.copytree(trained, tmp_path / "unfinished")
    torch.save({f"module.{k}": v for k, v in load_file(trained / "model.safetensors").items()}, tmp_path / "w.pth")
    (unfinished / "model.safetensors").unlink()
    for weights in (trained / "model.safetensors", unfinished, max(unfinished.glob("checkpoints/*"))):
        assert cli("evaluate", store, "--weights", weights, *OURS).json() == final
    outcome = cli("evaluate", store, "--weights", tmp_path / "w.pth", "--size", 32, "--rect", *OURS)
    assert outcome.json() == final
    assert "label order" in outcome.err


def test_classes_are_matched_by_name(cli, shapes, trained, final, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(reversed(CLASSES)))
    cli(
        "prep", "resize-imagenet", shapes, tmp_path / "data", "--sizes", "full", "--classes", tmp_path / "classes.txt"
    ).ok()
    assert cli("evaluate", tmp_path / "data", "--weights", trained, *OURS).json() == final


def test_nan_outputs_count_as_wrong(cli, store, trained, tmp_path):
    tensors = load_file(trained / "model.safetensors")
    tensors["7.bias"].fill_(float("nan"))
    save_file(tensors, tmp_path / "nan.safetensors")
    outcome = cli("evaluate", store, "--weights", tmp_path / "nan.safetensors", "--size", 32, *OURS)
    assert outcome.json() == {"images": 30, "top1": 0, "top5": 0}
    assert "30 images gave NaN" in outcome.err


def test_a_network_that_checks_its_state_dicts_version(cli, store, tmp_path):
    save_file(torchvision.models.mnasnet0_5(num_classes=10).state_dict(), tmp_path / "w.safetensors")
    options = ("--arch", "mnasnet0_5", "--size", 32, "--json")
    assert cli("evaluate", store, "--weights", tmp_path / "w.safetensors", *options).json()["images"] == 30


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_weights_are_explained(cli, store, trained, tmp_path):
    def evaluate(weights, *more):
        return cli("evaluate", store, "--weights", weights, *more)

    evaluate(tmp_path / "nowhere").refused("does not exist")
    evaluate(tmp_path).refused("no weights")
    evaluate(trained / "log.tsv").refused("not a safetensors file")
    evaluate(trained).refused("tiny:troubled", "--arch")
    evaluate(trained, "--arch", "resnet18").refused("does not fit resnet18")
    torch.save(torchvision.models.squeezenet1_1().state_dict(), tmp_path / "stock.pth")
    evaluate(tmp_path / "stock.pth").refused("--arch")
    evaluate(tmp_path / "stock.pth", "--arch", "squeezenet1_1").refused("1000 classes", "--classes")
    torch.save(RunsCode(tmp_path / "ran"), tmp_path / "code.pth")
    evaluate(tmp_path / "code.pth").refused("without running its code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_pretrained_resnet_scores_as_with_timms_preprocessing(photographs, photograph_store):
    timm = pytest.importorskip("timm")
    network, classes = timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), Store(photograph_store).classes
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        expected = sum(
            classes[network(prepare(Image.open(path).convert("RGB"))[None]).argmax()] == path.parent.name
            for path in photographs.glob("*/*/*")
        )
    command = ("evaluate", photograph_store, "--weights", "timm:resnet50.a1_in1k", "--batch", 25, "--json")
    scores = [on_ranks(processes, *command).json() for processes in (1, 2, 3)]
    print(f"timm's preprocessing: {expected} of 200; ours: {scores}")
    assert scores == [scores[0]] * 3
    assert abs(2 * scores[0]["top1"] - expected) <= 1


@pytest.mark.slow
def test_the_2018_flag_scores_a_pretrained_model(cli, photograph_store):
    pytest.importorskip("timm")
    scored = cli("evaluate", photograph_store, "--weights=timm:resnet18.a1_in1k").ok().out
    assert cli("legacy", photograph_store, "-e", "--pretrained", "--arch=timm:resnet18.a1_in1k").ok().out == scored
