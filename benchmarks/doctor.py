"""The doctor's verdicts on staged cases, then its prediction and the ETA against a real run of three phases.

    python -m benchmarks.doctor imagenette-96.tar.gz

Run it while nothing else runs. The slow source is a throttled disk, which needs root.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from benchmarks.accuracy.network import small_resnet
from benchmarks.harness import control_group
from fastimagenet.runs.run_folder import RunFolder

RECIPE = Path(__file__).parent / "accuracy" / "progressive.toml"
FASTIMAGENET = [sys.executable, "-m", "fastimagenet"]
SLOW_BYTES_A_SECOND = 500_000
CORES = sorted(os.sched_getaffinity(0))


def pinned_resnet(num_classes: int) -> nn.Module:
    """Each rank computes on a core of its own, as it would on a GPU of its own."""
    os.sched_setaffinity(0, {CORES[int(os.environ["LOCAL_RANK"])]})
    return small_resnet(num_classes)


@contextmanager
def busy(core: int) -> Iterator[None]:
    with subprocess.Popen(["taskset", "-c", str(core), sys.executable, "-c", "while True: pass"]) as other_program:
        try:
            yield
        finally:
            other_program.kill()


@contextmanager
def throttled(store: Path) -> Iterator[list[str]]:
    """Words to put before a command. Its imports are in the page cache, so only the store comes slowly."""
    device = f"{os.major(store.stat().st_dev)}:{os.minor(store.stat().st_dev)}"
    with (store / "train" / "96.data").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    version_1 = ("blkio.throttle.read_bps_device", f"{device} {SLOW_BYTES_A_SECOND}")
    with control_group("blkio", version_1, ("io.max", f"{device} rbps={SLOW_BYTES_A_SECOND}")) as join:
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(join)]


def diagnose(store: Path, *options: str, before: list[str] | None = None) -> tuple[dict, float]:
    started = time.monotonic()
    command = [*(before or []), *FASTIMAGENET, "doctor", store, f"--schedule={RECIPE}", "--json", *options]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL)), time.monotonic() - started


def print_verdicts(store: Path, seconds: float) -> None:
    def row(case: str, *options: str, before: list[str] | None = None) -> None:
        found, _ = diagnose(store, f"--seconds={seconds}", *options, before=before)
        said = " ".join(f"`{each['bottleneck']}`: {each['evidence']}" for each in found["findings"])
        print(f"| {case} | {said or 'none'} |", flush=True)

    two_ranks = ("--procs=2", "--set=ranks=2", "--set=batch=64")
    print("| case | verdict |\n|---|---|")
    row("healthy")
    row("healthy, two ranks", *two_ranks)
    row("pinned to one core", before=["taskset", "-c", str(CORES[0])])
    with busy(CORES[1]):
        row("another program on rank 1's core", *two_ranks, "--set=arch=benchmarks.doctor:pinned_resnet")
    row("ResNet-152", "--set=arch=resnet152")
    with throttled(store) as joining:
        row(f"a cold store on a disk of {SLOW_BYTES_A_SECOND / 1e6:g} MB/s", before=joining)


def print_forecasts(store: Path, scratch: Path, epochs: int, rounds: int) -> None:
    print("\n| processes | doctor took | predicted | outcome | error | worst ETA, from the first epoch's end |")
    print("|---|---|---|---|---|---|")
    for number in range(rounds):
        processes, run = 1 + number % 2, scratch / f"run{number}"
        options = [f"--epochs={epochs}", "--set=val_every=1", f"--set=ranks={processes}", f"--procs={processes}"]
        found, took = diagnose(store, *options)
        command = [*FASTIMAGENET, "launch", "one-machine", store, f"--schedule={RECIPE}", f"--out={run}", *options]
        warnings = subprocess.run(command, check=True, capture_output=True, text=True).stderr.count("doctor")
        records = RunFolder(run).read_metrics()
        outcome, predicted = 3600 * records[-1]["hours"], found["predicted_seconds"]
        later = [each for each in records if each["epoch"] or each["kind"] == "epoch"]
        worst = max(((3600 * each["hours"] + each["eta_seconds"]) / outcome - 1 for each in later), key=abs)
        figures = f"{took:.0f} s | {predicted:.0f} s | {outcome:.0f} s | {predicted / outcome - 1:+.0%} | {worst:+.0%}"
        print(f"| {processes} | {figures} |", "It warned of slowness." * bool(warnings), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", type=Path, help="train/ and val/ class folders of 96-pixel images")
    parser.add_argument("--seconds", type=float, default=15, help="of measuring, in each staged case; 0 for none")
    parser.add_argument("--epochs", type=int, default=24, help="of each real run")
    parser.add_argument("--rounds", type=int, default=4, help="real runs, on one process and on two in turn")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch) / "data"
        prep = [*FASTIMAGENET, "prep", "resize-imagenet", given.archive, store, f"--for={RECIPE}"]
        subprocess.run(prep, check=True, capture_output=True)
        if given.seconds:
            print_verdicts(store, given.seconds)
        print_forecasts(store, Path(scratch), given.epochs, given.rounds)


if __name__ == "__main__":
    main()
