"""The run folders of a sweep, with chosen accuracies, written without training."""

from safetensors.numpy import save_file

from fastimagenet.recipe import dump_recipe, load_recipe
from fastimagenet.runs.inputs import RunInfo
from fastimagenet.runs.metrics import Row
from fastimagenet.runs.run_folder import RunFolder, record_divergence


def make_seeds(out, name, finals, keys=(), hours=1.0, epochs=None, schedule="demo", data="abc"):
    """A run for each final top-1, whose best is a point higher. None stands for a run that diverged."""
    recipe = load_recipe(schedule, dict(keys), epochs)
    for seed, final in enumerate(finals):
        folder = RunFolder(out / f"{name}_seed-{seed}")
        folder.root.mkdir(parents=True)
        folder.write_info(RunInfo(recipe=dump_recipe(recipe), seed=seed, data_fingerprint=data, sources={}))
        if final is None:
            folder.write_table([Row(0, hours / 9, 90.0, 99.0)])
            record_divergence(folder.root, 1, "gradients keep overflowing")
        else:
            last = Row(recipe.epochs - 1, hours * (1 + seed / 100), final, final + 15)
            folder.write_table([Row(0, hours / 2, final + 1, final + 10), last])
            save_file({}, folder.weights_path)
    return out
