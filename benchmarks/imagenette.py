"""Imagenette's accuracy over a few seeds, by the default path or the plain one, as one rank under NCCL or Gloo.

Usage: python -m benchmarks.imagenette imagenette-96.tar.gz [--no-cuda-graphs] [--json FILE]
The recipe is imagenette-cpu with fast-resnet50's precision, optimizer, blurpool and average.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.harness import join_alone
from fastimagenet import train
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.schedule import load_recipe
from fastimagenet.sources import open_source
from fastimagenet.store.pack import pack

KEYS = (
    "ranks=1 batch=128 precision=bf16 blurpool=true optimizer=muon nesterov=true weight_decay=0.1 no_bias_wd=true "
    "ema=0.98 lr=0.01 lr_shape=linear warmup_epochs=0.5 val_every=100"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagenette", type=Path)
    parser.add_argument("--no-cuda-graphs", action="store_false", dest="cuda_graphs", default=None)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments, results = parser.parse_args(), []
    recipe = load_recipe("imagenette-cpu", KEYS.split(), arguments.epochs)
    with tempfile.TemporaryDirectory() as scratch:
        store = pack(open_source(arguments.imagenette), Path(scratch) / "data", {"train": [96], "val": [96]})
        for seed in range(arguments.seeds):
            join_alone()
            run = RunFolder(Path(scratch) / str(seed))
            train(store.root, recipe, run.root, seed=seed, cuda_graphs=arguments.cuda_graphs)
            start, *_, last = run.read_metrics()
            path = run.read_info().starts[0]["step"]
            results.append({"seed": seed, "top1": last["top1"], "start_seconds": start["seconds"], "step": path})
            taken = ", ".join(key for key in ("captured", "fused") if path[key]) or "plain"
            print(f"seed {seed}, {taken}: {last['top1']:.1f}% top-1", *path["notes"], flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
