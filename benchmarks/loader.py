"""Our loader beside torchvision, DALI, FFCV and TurboLoader, on the same images, crop, output type and cores.

Usage: python -m benchmarks.loader PHOTOGRAPHS [--peers PYTHON]

With --options, it compares the Loader's options with its defaults instead.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import compare, link_photographs, print_comparison
from benchmarks.pipelines import BATCH, endless, images_per_second
from fastimagenet import Loader
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.codecs import DEFAULT_QUALITY
from fastimagenet.data.store.pack import pack
from fastimagenet.data.store.reader import Store
from fastimagenet.utils.limits import available_cpus

CASES = {160: 128, 352: 224}
RECIPE_BATCH = {128: 512, 224: 256}
GIL_RATE, GIL_SECONDS = 500, 5
OPTIONS = {
    "the defaults": {},
    "indices": {"indices": True},
    "half of each class, balanced": {"fraction": 0.5, "weights": "balanced"},
    "two views, counting both": {"views": 2},
    "colour jitter": {"color_jitter": 0.4},
    "random erasing": {"random_erasing": 0.25},
    "bicubic": {"interpolation": "bicubic"},
    "either filter at random": {"interpolation": "random"},
}
OPTIONS_FOR_BLOCKS = ("the defaults", "bicubic", "either filter at random")


class Contender:
    """One of benchmarks.pipelines, in a process of its own that is idle between its turns."""

    def __init__(self, python: str, name: str, seconds: float, **arguments) -> None:
        command = [python, "-m", "benchmarks.pipelines", name, json.dumps(arguments, default=str)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._name, self._seconds = name, seconds

    def begin(self, seconds: float) -> None:
        print(seconds, file=self.process.stdin, flush=True)

    def result(self) -> float:
        if not (answer := self.process.stdout.readline()):
            raise SystemExit(f"The {self._name} pipeline failed; its error is above.")
        return float(answer)

    def __call__(self) -> float:
        self.begin(self._seconds)
        return self.result()

    def close(self) -> None:
        for process in [*psutil.Process(self.process.pid).children(), self.process]:
            process.kill()
        self.process.wait()


def export_jpegs(store: Store, size: int, folder: Path) -> Path:
    """The store's own JPEGs as class folders."""
    column = store.column("train", size)
    for position, label in enumerate(store.labels("train")):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        (folder / str(label) / f"{position}.jpg").write_bytes(column[position].tobytes())
    return folder


def print_gil_share(py_spy: Path, scratch: Path, title: str, name: str, **arguments) -> float:
    """The share of py-spy's samples, taken from outside, in which any thread held the GIL. Returns the rate."""
    arguments["batch"] = RECIPE_BATCH[arguments["size"]]
    with closing(Contender(sys.executable, name, 0.1, **arguments)) as contender:
        contender()
        contender.begin(GIL_SECONDS + 0.5)
        options = ["--gil", "--nonblocking", f"--rate={GIL_RATE}", f"--duration={GIL_SECONDS}", "--format=raw"]
        command = [py_spy, "record", *options, f"--pid={contender.process.pid}", f"--output={scratch / 'gil.txt'}"]
        summary = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        rate = contender.result()
    # A sample that could not be read is counted against us.
    share = sum(map(int, re.search(r"Samples: (\d+) Errors: (\d+)", summary).groups())) / (GIL_RATE * GIL_SECONDS)
    print(
        f"\n{title}, batch {arguments['batch']}, {arguments['workers']} threads: the GIL is held {share:.1%} of the "
        f"time at {rate:,.0f} images/s",
        flush=True,
    )
    return rate


def run_case(source: int, size: int, scratch: Path, peers: str | None, rounds: int, seconds: float) -> None:
    jpeg, blocks, raw = (
        pack(open_source(scratch / "source"), scratch / f"{encoding}-{source}", {"train": [source]}, encoding=encoding)
        for encoding in ("jpeg", "blocks", "raw")
    )
    folder = export_jpegs(jpeg, source, scratch / f"folder-{source}")
    entries = {"torchvision DataLoader": (sys.executable, "torchvision_folder", {"data": folder})}
    if peers:
        entries["DALI, CPU"] = (peers, "dali", {"data": folder})
        for mode, title in (("jpg", "FFCV, JPEG"), ("raw", "FFCV, raw")):
            entries[title] = (peers, "ffcv", {"data": (beton := scratch / f"{mode}-{source}.beton")})
            arguments = map(str, (raw.root, source, mode, DEFAULT_QUALITY, beton))
            subprocess.run([peers, "-m", "benchmarks.write_ffcv", *arguments], check=True, capture_output=True)
    for title, store in (("JPEG", jpeg), ("blocks", blocks), ("raw", raw)):
        entries[f"fastimagenet, {title}"] = (sys.executable, "ours", {"data": store.root})
    outputs = {
        output: {title: (*rest, options | {"normalise": normalise}) for title, (*rest, options) in entries.items()}
        for output, normalise in (("uint8", False), ("normalised", True))
    }
    outputs["uint8"]["floor: decoding the crops alone"] = (sys.executable, "bare_decoding", {"data": jpeg.root})
    if peers:
        tar = {"data": shutil.make_archive(str(folder), "tar", folder), "normalise": True}
        outputs["normalised"]["TurboLoader, JPEG"] = (peers, "turboloader", tar)
        outputs["normalised"]["TurboLoader, raw"] = (peers, "turboloader", tar | {"raw": True})

    with ExitStack() as running:
        contenders, case = {}, {"source": source, "size": size, "workers": available_cpus()}
        for output, entries in outputs.items():
            for title, (python, name, options) in entries.items():
                contenders[output, title] = contender = Contender(python, name, seconds, **case, **options)
                running.callback(contender.close)
                contender.begin(0.1)  # imports and compilation
        for contender in contenders.values():
            contender.result()
        rates = compare(contenders, rounds)
    for output, entries in outputs.items():
        print_comparison(f"Loading {source} -> {size}, {output}", {title: rates[output, title] for title in entries})
    if peers:
        measure = partial(print_gil_share, Path(peers).with_name("py-spy"), scratch, source=source, size=size)
        cores = available_cpus()
        rate = measure("JPEG", "ours", data=jpeg.root, workers=cores)
        measure("blocks", "ours", data=blocks.root, workers=cores)
        title = "JPEG on simulated cores"
        measure(title, "ours_on_simulated_cores", data=jpeg.root, workers=16, seconds_an_image=cores / rate)


def compare_options(source: int, size: int, scratch: Path, device: str, rounds: int, seconds: float) -> None:
    def rate(data: Path, options: dict) -> float:
        with Loader(data, size=size, source=source, batch=BATCH, device=device, **options) as loader:
            return images_per_second(endless(loader), seconds, BATCH * options.get("views", 1))

    photographs = open_source(scratch / "source")
    for encoding, titles in (("jpeg", OPTIONS), ("blocks", OPTIONS_FOR_BLOCKS)):
        data = pack(photographs, scratch / f"{encoding}-{source}", {"train": [source]}, encoding=encoding).root
        rate(data, {})
        rates = compare({title: partial(rate, data, OPTIONS[title]) for title in titles}, rounds)
        print_comparison(f"The Loader's options, {encoding}, {source} -> {size} on {device}", rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder or tar of unresized JPEGs")
    parser.add_argument("--peers", help="the Python of an environment with DALI, FFCV, TurboLoader and py-spy")
    parser.add_argument("--images", type=int, default=3200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each turn")
    parser.add_argument("--source", type=int, choices=CASES, action="append")
    parser.add_argument("--options", nargs="?", const="cpu", metavar="DEVICE", help="compare the Loader's options")
    arguments = parser.parse_args()
    for source in arguments.source or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            link_photographs(arguments.photographs, Path(scratch), arguments.images)
            run, choice = (compare_options, arguments.options) if arguments.options else (run_case, arguments.peers)
            run(source, CASES[source], Path(scratch), choice, arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
