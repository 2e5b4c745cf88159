"""The run folders of a sweep, with chosen accuracies, written without training."""

import json

from safetensors.numpy import save_file

from fastimagenet.recipe import dump_recipe, load_recipe
from fastimagenet.reports.report import PLANNED_NAME
from fastimagenet.runs.inputs import RunInfo
from fastimagenet.runs.metrics import SINGLE_LABEL
from fastimagenet.runs.run_folder import RunFolder, record_divergence


def make_seeds(
    out, name, finals, keys=(), hours=1.0, epochs=None, schedule="demo", data="abc", measures=SINGLE_LABEL, network=None
):
    """A run for each final score, whose best is a point higher. None stands for a run that diverged.

    With a `network`, the runs record that, and their unrounded scores after epochs of 1,000 images.
    """
    recipe = load_recipe(schedule, dict(keys), epochs)
    row = measures.row
    starts = [{"process": "1", "network": network}] if network else []
    for seed, final in enumerate(finals):
        folder = RunFolder(out / f"{name}_seed-{seed}")
        folder.root.mkdir(parents=True)
        inputs = {"recipe": dump_recipe(recipe), "seed": seed, "data_fingerprint": data, "sources": {}}
        folder.write_info(RunInfo(**inputs, starts=starts))
        if final is None:
            folder.write_table([row(0, hours / 9, 90.0, 99.0)])
            record_divergence(folder.root, 1, "gradients keep overflowing")
            continue
        last = row(recipe.epochs - 1, hours * (1 + seed / 100), final, final + 15)
        folder.write_table(rows := [row(0, hours / 2, final + 1, final + 10), last])
        save_file({}, folder.weights_path)
        if network:
            place = {"kind": "epoch", "step": 10}
            folder.write_metrics([place | each._asdict() | {"images_seen": 1000 * (each.epoch + 1)} for each in rows])
    return out


def make_failed(out, name, keys=(), seed=0, schedule="demo", data="abc"):
    """A run that failed before it began to train."""
    folder = out / f"{name}_seed-{seed}"
    folder.mkdir(parents=True)
    recipe = dump_recipe(load_recipe(schedule, dict(keys)))
    (folder / PLANNED_NAME).write_text(json.dumps({"recipe": recipe, "data_fingerprint": data}))
    (folder / "console.log").write_text("Error: no")
    return out
