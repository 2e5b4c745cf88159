"""What the record of a run's inputs costs on a store of ImageNet's number of images: python -m benchmarks.record"""

import argparse
import io
import json
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

import fastimagenet as fi
from fastimagenet.data.sources.imagenet import CLASSES, IMAGES
from fastimagenet.models import weight_files
from fastimagenet.runs import INPUTS_KEY, TRAINED_ON_KEY
from fastimagenet.runs.origin import read_origin, without_seen
from fastimagenet.runs.run_folder import whole_metadata
from fastimagenet.training import context

SIZE = 8


def network(num_classes: int) -> nn.Module:
    """So small that the record's share of a run is far above its share of any real one."""
    layers = (nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    return nn.Sequential(*layers, nn.Linear(128, num_classes))


def write_pictures(archive: Path) -> None:
    """One JPEG, with other bytes after its end for each picture, so that their lengths vary as photographs' do."""
    chance = np.random.default_rng(0)
    Image.fromarray(chance.integers(0, 256, (SIZE, SIZE, 3), np.uint8)).save(picture := io.BytesIO(), "JPEG")
    with tarfile.open(archive, "w") as tar:
        for split, count in IMAGES.items():
            for number in range(count):
                content = picture.getvalue() + chance.bytes(8 + number % 251)
                member = tarfile.TarInfo(f"{split}/class{number % CLASSES}/{number}.jpg")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
                tar.members.clear()  # type: ignore[attr-defined]


def timed(module: object, name: str, seconds: dict[str, float]) -> None:
    function = getattr(module, name)

    def wrapper(*arguments: object) -> object:
        started = time.perf_counter()
        result = function(*arguments)
        seconds[name] = seconds.get(name, 0) + time.perf_counter() - started
        return result

    setattr(module, name, wrapper)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, help="keep the store here, and use it again")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = arguments.store or scratch / "store"
        if not (data / "store.json").exists():
            write_pictures(scratch / "pictures.tar")
            fi.pack(scratch / "pictures.tar", data, SIZE, encoding="raw")
        seconds: dict[str, float] = {}
        timed(context, "record_inputs", seconds)
        for function in ("_header_crc", "file_pieces"):  # all of a file's header, and not only the record
            timed(weight_files, function, seconds)
        phase = {"epochs": arguments.epochs, "size": SIZE, "batch": 1024, "lr": 0.01}
        recipe = fi.Recipe(ranks=1, precision="fp32", init_bn0=False, phases=[phase])
        result = fi.train(data, recipe, scratch / "run", network=network, device="cpu")
        headers = [whole_metadata(path) or {} for path in (scratch / "run").rglob("*.safetensors")]
        sizes = [len(each[TRAINED_ON_KEY]) + len(each.get(INPUTS_KEY, "")) for each in headers]
        started = time.perf_counter()
        _, left_out = without_seen(context.store_for(data, recipe, None), [read_origin(str(scratch / "run"))])
        figures = {
            "run_seconds": 3600 * result.hours,
            "record_seconds": seconds,
            "share_of_the_run": sum(seconds.values()) / (3600 * result.hours),
            "megabytes_a_file": max(sizes) / 1e6,
            "megabytes_in_the_folder": (sum(sizes) + (scratch / "run/run.json").stat().st_size) / 1e6,
            "seconds_added_to_evaluate": time.perf_counter() - started,
            "left_out": left_out,
        }
        print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
