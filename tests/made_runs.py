"""Run folders with round figures, written without training."""

import json

from safetensors.numpy import save_file

from fastimagenet.recipe import dump_recipe, load_recipe
from fastimagenet.runs.metrics import Row, format_tsv

TABLE = "epoch\thours\ttop1Accuracy\ttop5Accuracy\n0\t0.5\t40\t70\n1\t1.0\t76.5\t93.0\n2\t1.5\t76.0\t93.2\n"
RECIPE = (
    'arch = "resnet50"\nranks = 2\nval_every = 2\n'
    "[[phase]]\nepochs = 3\nsize = [128, 192]\nbatch = 100\n[[phase]]\nepochs = 2\nsize = 224\nbatch = 50\n"
)
SCORES = {1: (40.0, 70.0), 3: (76.0, 93.5), 4: (76.5, 93.25)}
ODD_TERM = r"<b>$\oops$</b>"


def made_records():
    """Five epochs of 2,000 images, each logged twice. They train for 10 s in phase 1 and 20 s in phase 2."""
    records, clock = [], 0.0

    def add(kind, epoch, step, passed, **values):
        nonlocal clock
        clock += passed
        records.append({"kind": kind, "epoch": epoch, "step": step, "hours": clock / 3600, **values})

    add("start", 0, 0, 7, seconds={"setup": 3, "compile": 4})
    for epoch, size in enumerate((128, 160, 192, 224, 224)):
        phase = 1 + (epoch > 2)
        shared = {"phase": phase, "size": size, "loss": 6.0 - epoch, "lr": 1 / phase, "images_per_second": 200 / phase}
        for half in (1, 2):
            seconds, seen = {"data": phase, "compute": 4 * phase}, 2000 * epoch + 1000 * half
            add("steps", epoch, 5 * phase * half, 5 * phase, seconds=seconds, images_seen=seen, **shared)
        top1, top5 = SCORES.get(epoch, (None, None))
        after = {"save": 1} | ({"validate": 3} if top1 else {})
        shared |= {"top1": top1, "top5": top5, "batch": 100 // phase, "images_seen": seen}
        seconds = {"data": 2 * phase, "compute": 8 * phase, **after}
        add("epoch", epoch, 10 * phase, sum(after.values()), seconds=seconds, **shared)
    return records


def make_run(folder, records=None, flip_averaged=False, on_imagenet=True, more=None):
    """Finished, unless it is given only some of the records. `more` is added to the record of its start."""
    folder.mkdir(parents=True)
    if records is None:
        records = made_records()
        save_file({}, folder / "model.safetensors")
    hardware = {"host": "private-host", "device": "NVIDIA H100", "processes": 2}
    start = {"command": "fastimagenet train /private/path", "hardware": hardware, "versions": {"torch": "2.11.0"}}
    info = {"format": 1, "recipe": RECIPE, "starts": [start | (more or {})], "on_imagenet": on_imagenet}
    (folder / "run.json").write_text(json.dumps(info))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    validated = [each for each in records if each["kind"] == "epoch" and each["top1"]]
    rows = [Row(each["epoch"], each["hours"], each["top1"], each["top5"]) for each in validated]
    (folder / "log.tsv").write_text(format_tsv(rows, flip_averaged))
    return folder


def event_points(path):
    """The (step, value) pairs of each tag, as the reader in TensorBoard's server finds them."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(path), size_guidance={"tensors": 0}).Reload()
    tags = events.Tags()["tensors"]
    return {tag: [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(tag)] for tag in tags}


def with_added_metrics(records):
    """The records with the keys that older runs lack, and with a user's terms of awkward names and values."""
    for record in records:
        if record["kind"] == "steps":
            record |= {"gradient_norm": 2.0, ODD_TERM: -1.0 - record["epoch"], "batch": "text", "top1": [1, 2]}
        elif record.get("top1"):
            record |= {"val_loss": 5.0 - record["epoch"], "mean_per_class": record["top1"] / 2, "recall": {"cat": 1}}
            record["ece"] = 0.1 if record["epoch"] > 1 else "unknown"
    return records


def make_imagenet_run(folder, recipe, top1, **info):
    """A run on ImageNet with these accuracies after its first epochs, or after the numbers of epochs in a dict."""
    folder.mkdir(parents=True)
    scores = top1 if isinstance(top1, dict) else dict(enumerate(top1, 1))
    rows = [Row(done - 1, done / 50, score, (100 + score) / 2) for done, score in scores.items()]
    info = {"format": 2, "recipe": dump_recipe(load_recipe(recipe)), "seed": 0, "on_imagenet": True} | info
    (folder / "run.json").write_text(json.dumps(info))
    (folder / "log.tsv").write_text(format_tsv(rows))
    return folder
