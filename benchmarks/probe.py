"""`probe` against scikit-learn on the same features, and its time against ten epochs with freeze=all-but-head.

Both are timed as whole commands, at the same size and otherwise with their defaults. The probe starts without kept
features.

Usage: python -m benchmarks.probe PICTURES
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from fastimagenet import pack
from fastimagenet.data.store.reader import Store
from fastimagenet.utils.console import show_messages
from fastimagenet.utils.limits import available_cpus

# With enough images of each class for the pass to outweigh a command's start.
MODELS = {"hf:facebook/dinov2-small": 75, "timm:resnet18.a1_in1k": 180}
VAL_SHARE = 0.2
MOST_POINTS = 0.5
MOST_TIME_SHARE = 0.2


def small_store(pictures: Path, scratch: Path, classes: int, per_class: int) -> Store:
    val_images = round(per_class * VAL_SHARE)
    for split, count in (("train", per_class - val_images), ("val", val_images)):
        for folder in sorted((pictures / split).iterdir())[:classes]:
            (links := scratch / "source" / split / folder.name).mkdir(parents=True)
            for path in sorted(folder.iterdir())[:count]:
                (links / path.name).symlink_to(path.absolute())
    return Store(pack(scratch / "source", scratch / "data", sizes=["full"]))


def timed(*words: object) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "fastimagenet", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - started, done.stdout


def scikit_learns(store: Store, cache: Path, c: float) -> dict[str, float]:
    def examples(split: str) -> tuple[np.ndarray, np.ndarray]:
        (path,) = cache.glob(f"{split}-*.features")
        labels = store.labels(split)
        return np.fromfile(path, "<f4")[:-1].reshape(len(labels), -1).astype(float), labels

    models = {
        "knn_top1": KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07)),
        "linear_top1": LogisticRegression(C=c, tol=1e-7, max_iter=5000),
    }
    return {name: 100 * model.fit(*examples("train")).score(*examples("val")) for name, model in models.items()}


def measure(model: str, scratch: Path, arguments: argparse.Namespace) -> bool:
    """Print a model's figures, and return whether they are within the limits."""
    store = small_store(arguments.pictures, scratch, arguments.classes, round(MODELS[model] * arguments.scale))
    data = os.fspath(store)
    options = [f"--size={arguments.size}", f"--cache={scratch / 'features'}"]
    seconds, printed = timed("probe", data, f"--weights={model}", f"--out={scratch / 'probe'}", *options)
    ours = json.loads(printed)
    theirs = scikit_learns(store, scratch / "features", ours["linear_c"])
    print(f"\n{model}: {store.split('train').images:,} training and {ours['images']:,} validation images")
    for name, value in theirs.items():
        print(f"  {name}: {ours[name]:.2f}, and scikit-learn's {value:.2f}", flush=True)
    is_within = all(abs(ours[name] - value) <= MOST_POINTS for name, value in theirs.items())
    if arguments.accuracy_only:
        print(f"  probe: {seconds:.1f} s")
        return is_within
    keys = [f"arch={model}", "freeze=all-but-head", f"size={arguments.size}"]
    command = ["train", data, "--schedule=fine-tune", "--epochs=10", f"--out={scratch / 'frozen'}"]
    frozen_seconds, table = timed(*command, *(f"--set={key}" for key in keys))
    top1 = float(table.splitlines()[-1].split()[2])
    print(f"  probe: {seconds:.1f} s; ten frozen epochs: {frozen_seconds:.1f} s, to a top-1 of {top1:.2f}")
    print(f"  ratio: {seconds / frozen_seconds:.3f}", flush=True)
    return is_within and seconds <= MOST_TIME_SHARE * frozen_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, help="a folder with train/CLASS and val/CLASS, such as mini-ImageNet's")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--classes", type=int, default=20)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the images; a GPU needs many more")
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--accuracy-only", action="store_true", help="leave out the ten epochs")
    arguments = parser.parse_args()
    show_messages(False)
    print(f"{arguments.classes} classes at {arguments.size} pixels, {available_cpus()} cores")
    missed = []
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            if not measure(model, Path(scratch), arguments):
                missed.append(model)
    if missed:
        raise SystemExit(f"Over {MOST_POINTS} points or {MOST_TIME_SHARE:.0%} of the time: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
