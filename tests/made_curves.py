"""Run folders with whole curves, written without training, for the tests and the benchmark of the charts."""

import json
import math
import random

from safetensors.numpy import save_file

from fastimagenet.recipe import dump_recipe, load_recipe
from fastimagenet.runs.inputs import RunInfo
from fastimagenet.runs.metrics import SINGLE_LABEL
from fastimagenet.runs.run_folder import RunFolder, record_divergence

STEPS = 200  # an epoch


def make_curves(
    out, name, final, keys=(), seeds=1, epochs=6, logs=4, stop=None, diverges=False, hours=1.0, measures=SINGLE_LABEL
):
    """Seeds that climb to `final`, `final + 1` and so on, and log `logs` times an epoch.

    They end after `stop` steps in all, if that is given. A run that `diverges` gets there with a loss of 7e29.
    """
    recipe = load_recipe("demo", dict(keys), epochs)
    for seed in range(seeds):
        folder = RunFolder(out / f"{name}_seed-{seed}")
        folder.root.mkdir(parents=True)
        starts = [{"process": "1", "steps_per_epoch": [STEPS] * 3}]
        folder.write_info(
            RunInfo(recipe=dump_recipe(recipe), seed=seed, data_fingerprint="abc", sources={}, starts=starts)
        )
        noise = random.Random(f"{name} {seed}")
        records, rows = [], []
        last = stop or epochs * STEPS
        for done in [*range(STEPS // logs, last, STEPS // logs), last]:
            epoch, step = divmod(done - 1, STEPS)
            share = done / (epochs * STEPS)
            level = (final + seed) * share**0.3 + 3 * (1 - share) * noise.random()
            loss = 7e29 ** (done / last) ** 8 * 7 if diverges else 7 - level / 15 + noise.random() / 10
            seconds = {"data": 1, "compute": 3600 * hours / epochs / logs - 1}
            record = {"epoch": epoch, "step": step + 1, "hours": hours * share, "images_seen": 64 * done}
            record |= {"loss": min(loss, 7e29), "lr": 0.05 * (1 + math.cos(math.pi * share)), "seconds": seconds}
            record |= {"gradient_norm": 1 + noise.random(), "images_per_second": noise.gauss(3000, 50)}
            records.append({"kind": "steps", **record})
            if step + 1 == STEPS:
                rows.append(measures.row(epoch, hours * share, level, 50 + level / 2))
                record |= {"seconds": {part: logs * value for part, value in seconds.items()}, "val_loss": loss + 0.1}
                del record["gradient_norm"]
                records.append({"kind": "epoch", **record, **rows[-1]._asdict()})
                records[-1] |= {"mean_per_class": level - 1} if measures == SINGLE_LABEL else {}
        folder.metrics_path.write_text("".join(json.dumps(record) + "\n" for record in records))
        if rows:
            folder.write_table(rows)
        if diverges:
            record_divergence(folder.root, epoch, "the loss is not finite")
        elif not stop:
            save_file({}, folder.weights_path)
    return out


def make_large_sweep(out, settings=50, seeds=2, epochs=300, logs=2):
    for number in range(settings):
        keys = {"weight_decay": 1e-5 * 2 ** (number // 5 * 50 / settings), "mixup": number % 5 / 10}
        make_curves(out, f"n-{number}", 60 + number * 7 % 50 / 4, keys, seeds, epochs, logs, hours=5 + number % 7)
    return out
