"""The speed of single-label training and validation, beside that of an earlier commit.

Usage: python -m benchmarks.against_commit COMMIT [--rounds N] [--device cpu|cuda]
Each version has a process of its own, and they take turns at one short run. The network is tiny, so that any work that
the loader, the step or the loop has gained would show.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from fastimagenet import pack
from fastimagenet.data.synthetic import draw_image_set

ROOT = Path(__file__).parents[1]
RECIPE = 'arch = "tiny:resnet"\nranks = 1\nprecision = "fp32"\n[[phase]]\nepochs = 4\nsize = 32\nbatch = 32\nlr = 0.1\n'
# It trains into each folder that it is sent, and answers with an empty line.
WORKER = """
import contextlib, io, sys
import fastimagenet
data, recipe, device = sys.argv[1:]
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        fastimagenet.train(data, recipe, line.strip(), device=device)
    print(flush=True)
"""


def seconds_of_run(worker: subprocess.Popen, out: Path) -> dict[str, float]:
    assert worker.stdin
    assert worker.stdout
    print(out, file=worker.stdin, flush=True)
    if not worker.stdout.readline():
        sys.exit(f"The run {out.name} failed.")
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    epochs = [each["seconds"] for each in records if each["kind"] == "epoch"]
    return {
        "training": sum(each["data"] + each["compute"] for each in epochs),
        "validation": sum(each["validate"] for each in epochs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        scratch = Path(folder)
        (earlier := scratch / "earlier").mkdir()
        archive = subprocess.run(["git", "archive", arguments.commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x"], cwd=earlier, input=archive.stdout, check=True)
        (recipe := scratch / "recipe.toml").write_text(RECIPE)
        draw_image_set(scratch / "images", train_per_class=150, val_per_class=100, short_side=48)
        pack(scratch / "images", scratch / "data", recipes=recipe)
        workers = {}
        for name, tree in (("earlier", earlier), ("now", ROOT)):
            command = [sys.executable, "-c", WORKER, str(scratch / "data"), str(recipe), arguments.device]
            environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{tree / 'tests'}"}
            pipe = subprocess.PIPE
            worker = subprocess.Popen(command, cwd=tree, env=environment, stdin=pipe, stdout=pipe, text=True)
            workers[name] = running.enter_context(worker)
        _warming_up, *rounds = (
            {
                name: seconds_of_run(workers[name], scratch / f"{name}-{number}")
                for name in sorted(workers, reverse=bool(number % 2))
            }
            for number in range(arguments.rounds + 1)
        )
    for part in ("training", "validation"):
        low, median, high = statistics.quantiles([each["earlier"][part] / each["now"][part] for each in rounds])
        print(f"{part}: {median:.2f} times the speed of {arguments.commit} (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main()
