"""Interleaved rounds, medians and spread, the photographs to run them on, and limits to run them under."""

import itertools
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fastimagenet.utils.limits import MEMBERSHIP, MOUNT, available_cpus

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import null_gpu

CLASSES = 10
# The null GPU only counts copies of more bytes than this, since a real one makes them without the host.
COPY_LIMIT = 1 << 16


def null_gpu_environment(**options: bool) -> dict[str, str]:
    if reason := null_gpu.unavailable():
        sys.exit(f"Not measured: {reason}.")
    return null_gpu.environment(copy_limit=COPY_LIMIT, **options)


def require_null_gpu() -> None:
    """Unless this process is on the null GPU, run its command again there, and exit."""
    if not null_gpu.is_loaded():
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=null_gpu_environment()))


def require_some_gpu() -> None:
    import torch

    if not torch.cuda.is_available():
        require_null_gpu()


def link_photographs(photographs: Path, scratch: Path, count: int) -> Path:
    """Class folders of `count` training images, repeating the JPEGs of a folder or tar as often as it takes."""
    originals = scratch / "originals"
    if photographs.is_file():
        with tarfile.open(photographs) as archive:
            archive.extractall(originals, filter="data")
    else:
        originals.mkdir()
        for number, path in enumerate(itertools.islice(_jpegs_in(photographs), count)):
            shutil.copyfile(path, originals / f"{number}.jpg")
    paths = sorted(_jpegs_in(originals))
    if not paths:
        raise SystemExit(f"No JPEGs in {photographs}. Give a folder or tar of unresized photographs.")
    for number, path in zip(range(count), itertools.cycle(paths)):
        folder = scratch / "source" / "train" / f"class{number % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        os.link(path, folder / f"{number:07}.jpg")
    return scratch / "source"


def join_alone() -> None:
    """Make this process a world of one, so that a GPU's step goes through DDP and NCCL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)


def compare(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contender's rates. They take turns, so that a slow minute slows them all."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            rates[name].append(measure())
    return rates


def print_comparison(title: str, rates: Mapping[str, list[float]]) -> None:
    """A Markdown table, with ratios to the first contender."""
    baseline = statistics.median(next(iter(rates.values())))
    print(f"\n{title}, on {available_cpus()} cores\n\n| | images/s | lowest to highest | ratio |\n|---|---|---|---|")
    for name, each in rates.items():
        median = statistics.median(each)
        print(
            f"| {name} | {median:,.0f} | {min(each):,.0f} to {max(each):,.0f} | {median / baseline:.2f} |", flush=True
        )


@contextmanager
def control_group(controller: str, version_1: tuple[str, str], version_2: tuple[str, str]) -> Iterator[Path]:
    """A new cgroup below this process's own, with one (file, value) set. Yields the file through which to join it."""
    groups = {kind: name[1:] for _, kind, name in (line.split(":", 2) for line in MEMBERSHIP.read_text().split())}
    parent = MOUNT / controller / groups[controller] if controller in groups else MOUNT / groups[""]
    name, value = version_1 if controller in groups else version_2
    group = parent / f"fastimagenet-benchmark-{os.getpid()}"
    try:
        group.mkdir()
        (group / name).write_text(value)
        yield group / "cgroup.procs"
    except PermissionError:
        raise SystemExit(f"Cannot set {name} below {parent}. Run as root, in a cgroup that may delegate it.") from None
    finally:
        if group.exists():
            group.rmdir()


def _jpegs_in(folder: Path):
    return (path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
