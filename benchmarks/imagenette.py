"""A bottleneck ResNet's accuracy on Imagenette over a few seeds, through `launch one-machine`.

Usage: python -m benchmarks.imagenette imagenette-96.tar.gz [--seeds N] [--json FILE] [OPTIONS OF launch one-machine]
The recipe has fast-resnet50's precision, optimizer, blurpool and average.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from fastimagenet import pack
from fastimagenet.runs.run_folder import RunFolder

RECIPE = Path(__file__).parent / "accuracy" / "bottleneck.toml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("imagenette", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    (arguments, options), results = parser.parse_known_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        pack(arguments.imagenette, data := Path(scratch) / "data", recipes=RECIPE)
        for seed in range(arguments.seeds):
            run = RunFolder(Path(scratch) / str(seed))
            words = [str(data), f"--schedule={RECIPE}", f"--out={run.root}", f"--seed={seed}", *options]
            subprocess.run([sys.executable, "-m", "fastimagenet", "launch", "one-machine", *words], check=True)
            (start, *_, last), recorded = run.read_metrics(), run.read_info().starts[-1]
            path, dtype = recorded["step"], recorded["settings"]["dtype"]
            results.append({"seed": seed, "top1": last["top1"], "start_seconds": start["seconds"], "step": path})
            taken = f"{dtype}, {path['kernels']} kernels{', captured' * path['captured']}"
            print(f"seed {seed}, {taken}: {last['top1']:.1f}% top-1", *path["notes"], flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
