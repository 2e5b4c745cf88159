"""Every kind of file that we write is flipped, zeroed and cut. Each case ends in the right result or a clear error."""

import hashlib
import logging
import shutil
from collections import Counter
from functools import partial

import pytest
import torch
from campaign import Campaign, Subject, Timed
from support import ROOT, files_of

import fastimagenet as fi
from fastimagenet.data.store.job import PackJob
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.verify import verify
from fastimagenet.data.synthetic import draw_image_set
from fastimagenet.models.export import export
from fastimagenet.reports.report import read_results
from fastimagenet.runs.metrics import Target
from fastimagenet.utils.console import show_messages

ARCH, SIZE = "tiny:resnet", 20
KEYS = {"ranks": 1, "size": 16, "source": SIZE, "batch": 10, "rect_val": False, "arch": ARCH}
STORE_FILES = ("store.json", "*/*")
RUN_FILES = ("*.*", "checkpoints/*")


def digest(*tensors):
    return hashlib.sha256(b"".join(each.contiguous().numpy().tobytes() for each in tensors)).hexdigest()


def load(data, loader="cpu", size=SIZE):
    batches = []
    for split in ("train", "val"):
        with fi.Loader(data, split, 12, size, batch=10, workers=1, loader=loader) as each:
            batches += [digest(*batch) for batch in each]
    return Store(data).classes, batches


def verified(data):
    if problems := verify(Store(data)):
        raise fi.UserError("\n".join(problems))
    return {name: content for name, content in files_of(data).items() if name != "store.json"}, Store(data).manifest


def report(run):
    (result,) = read_results(run)
    for note in result.notes:
        logging.getLogger("fastimagenet").warning("%s", note)
    return Timed(result.rows, result.summary(Target.parse("top5=10")))


def outputs(name, folder):
    network = fi.load_model(folder / name, ARCH)
    with torch.no_grad():
        return (
            network.classes,
            network.mean,
            network.std,
            digest(network(torch.linspace(-2, 2, 768).view(1, 3, 16, 16))),
        )


@pytest.fixture(scope="module")
def campaign(recipe, tmp_path_factory):
    show_messages(True)
    root = tmp_path_factory.mktemp("campaign")
    draw_image_set(root / "images", train_per_class=2, val_per_class=1, short_side=24)

    def pack(data, sizes=(SIZE,), **options):
        fi.pack(root / "images", data, sizes=sizes, val_sizes=sizes, workers=1, **options)
        return data

    def train(run, data=root / "jpeg", **options):
        result = fi.train(data, recipe, run, overrides=KEYS, device="cpu", workers=1, **options)
        return [(row.epoch, round(row.top1, 3), round(row.top5, 3)) for row in result.history], outputs("", run)

    def evaluate(data, weights):
        return fi.evaluate(data, weights, arch=ARCH, device="cpu", workers=1)

    def exported(run):
        export(str(run), run / "export", arch=ARCH)
        return files_of(run / "export")

    def from_scratch(data):
        shutil.rmtree(root / "scratch", ignore_errors=True)
        return train(root / "scratch", data)

    for encoding in ("jpeg", "blocks", "raw"):
        pack(root / encoding, encoding=encoding, val_encoding=encoding)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PackJob, "finish", lambda *_: 1 / 0)
        pack(root / "half-made", encoding="blocks")
    train(run := root / "run")
    shutil.copytree(run, root / "stopped", ignore=shutil.ignore_patterns("model.safetensors", "epoch-00004*"))
    shutil.copytree(run, root / "pruned", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.copytree(run, root / "two-behind", ignore=shutil.ignore_patterns("model.safetensors"))
    export(str(run), root / "export", arch=ARCH)
    store = {name: partial(Subject, root / name, STORE_FILES) for name in ("jpeg", "blocks", "raw")}
    subjects = {
        "load JPEG": store["jpeg"](load),
        "load JPEG with DALI": store["jpeg"](partial(load, loader="dali")),
        "load blocks": store["blocks"](load),
        "hold blocks": store["blocks"](partial(load, loader="resident")),
        "copy raw crops": store["raw"](partial(load, loader="device")),
        "load a released store": Subject(ROOT / "tests/format-1/store", ("*/*",), partial(load, size=16)),
        "verify": store["blocks"](verified),
        "train from a store": store["raw"](from_scratch),
        "evaluate on a store": store["raw"](lambda data: evaluate(data, run)),
        "add a size": store["jpeg"](lambda data: load(pack(data, [14]), size=14)),
        "finish packing": Subject(root / "half-made", ("*.json", "*/*"), lambda data: load(pack(data))),
        "resume": Subject(root / "stopped", RUN_FILES, train),
        "resume from an earlier checkpoint": Subject(root / "two-behind", ("checkpoints/*",), train),
        "repeat a finished run": Subject(run, RUN_FILES, train),
        "repeat it without checkpoints": Subject(root / "pruned", RUN_FILES, train),
        "report": Subject(run, ("run.json", "metrics.jsonl", "log.tsv", "model.safetensors"), report),
        "evaluate a run": Subject(run, ("model.safetensors",), partial(evaluate, root / "raw")),
        "load the best": Subject(run, ("best.safetensors",), partial(outputs, "best.safetensors")),
        "export a run": Subject(run, ("model.safetensors",), exported),
        **{
            f"load {name}": Subject(folder, patterns, partial(outputs, name))
            for folder, name, patterns in (
                (run, "checkpoints/epoch-00004-step-0000000.safetensors", ("checkpoints/epoch-00004*",)),
                (root / "export", "model.safetensors", ("*",)),
                (root / "export", "model.pth", ("model.pth", "*.json")),
            )
        },
    }
    return Campaign(subjects, root)


@pytest.mark.lengthy
def test_a_quick_share(campaign):
    endings = Counter(campaign.try_case(seed)[1] for seed in range(132))
    assert endings["refused"] > 60 and endings["right"] and endings["warned"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_two_thousand_cases(campaign, capsys):
    endings = Counter(campaign.try_case(seed) for seed in range(1000, 3000))
    capsys.readouterr()
    for (subject, ending), count in sorted(endings.items()):
        print(f"{count:5} {ending:8} {subject}")
    assert len({subject for subject, _ in endings}) == 22
