"""Show that a change to the source changes no bit of any result, and nothing in the public interface.

    python benchmarks/same_results.py record FILE.json [NAME...]     before the change
    python benchmarks/same_results.py compare FILE.json [NAME...]    after it; exits 1 if anything differs

It runs the fastimagenet that this Python imports, through the command line and the names in `__all__` alone, so it
works on any commit. Bits depend on the CPU and on the libraries' versions, so record and compare on one machine.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import inspect
import io
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import typing
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from PIL import Image
from safetensors import safe_open

import fastimagenet as fi
from fastimagenet.cli.app import app

Findings = dict[str, Any]

SEED = 1
CLASSES = ("ant", "bee", "cat", "dog", "eel", "fox", "gnu")
TIMED_KEYS = {"hours", "seconds", "images_per_second", "eta_seconds", "table_row", "line_checksum"}
ABSENT = "(absent)"

# A module of its own, so that other ranks can import it, and so that an edit to this file changes no run's record.
OWN_CODE = """
import os
import signal

from torch import nn
from torchvision.models.resnet import BasicBlock

import fastimagenet as fi


def build(num_classes):
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
    stem = [nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, num_classes)]
    return nn.Sequential(*stem, BasicBlock(8, 16, 2, shortcut), *head)


def objective(network, batch):
    logits = network(batch.images).float()
    penalty = logits.logsumexp(1).square().mean()
    return {"loss": nn.functional.cross_entropy(logits, batch.targets) + 0.01 * penalty, "penalty": penalty}


def augment(images, labels):
    return images + 0.1 * images.new_empty(images.shape).normal_()


class Interrupt(fi.Callback):
    def on_step(self, run):
        if run.step == 6:
            os.kill(os.getpid(), signal.SIGTERM)
"""
TINY = "own_code:build"

PHASES = [
    {"epochs": 1, "size": 16, "source": 24, "batch": 8, "lr": [0.02, 0.1]},
    {"epochs": 1, "size": 32, "source": 40, "batch": 6, "lr": [0.1, 0.01], "rect_val": True},
]
RAMP = {"epochs": 3, "size": [16, 32], "size_step": 8, "source": 40, "batch": 8, "lr": 0.01, "min_scale": 0.3}
BASE_RECIPE = {"arch": TINY, "ranks": 2, "precision": "fp32", "phases": PHASES}
# fmt: off
RUNS: dict[str, dict[str, Any]] = {
    "sgd": {"nesterov": True, "label_smoothing": 0.1, "max_momentum": 0.95, "flip": "alternating"},
    "adamw": {
        "optimizer": "adamw", "phases": [RAMP], "lr_shape": "cosine", "warmup_epochs": 0.5, "ema": 0.9, "mixup": 0.4,
        "cutmix": 1.0, "randaugment": 9, "color_jitter": 0.4, "random_erasing": 0.5, "clip_grad": 0.1,
        "no_bias_wd": True, "weight_decay": 0.05, "interpolation": "random",
    },
    "lars-bf16": {
        "optimizer": "lars", "precision": "bf16", "lr_shape": "polynomial", "blurpool": True, "flip_average": True,
        "sampling": "balanced", "ema": 0.9,
    },
    "sgd-fp16": {
        "precision": "fp16", "loss_scale": "dynamic", "decoupled_decay": True, "class_weights": "balanced",
        "lr_shape": "step", "lr_steps": [1], "clip_grad": 0.5,
    },
    "muon": {"optimizer": "muon", "phases": [RAMP], "loss": "bce", "ranks": 1, "resize_mode": "pad", "val_every": 2},
    "torch-optimizer": {
        "optimizer": "torch:NAdam", "optimizer_options": {"betas": [0.8, 0.99]}, "objective": "own_code:objective",
        "augment": "own_code:augment", "classes": ["fox", "ant", "cat"], "holdout": 0.3,
    },
    "teacher": {"teacher": "runs/sgd", "teacher_arch": TINY, "distill_temperature": 2.0, "mixup": 0.2},
    "fine-tune": {
        "pretrained": "runs/sgd", "optimizer": "adamw", "freeze": ["0", "1"], "layer_decay": 0.75,
        "head_lr_factor": 2.0, "classes": ["bee", "dog", "gnu"], "fraction": 0.8,
    },
    "torchvision": {"arch": "shufflenet_v2_x0_5", "ranks": 1, "phases": [PHASES[1] | {"batch": 32}]},
    "timm": {
        "arch": "timm:test_convnext", "drop_path": 0.2, "optimizer": "timm:lamb", "ranks": 1,
        "phases": [PHASES[1] | {"batch": 32}],
    },
}
LOADERS: dict[str, dict[str, Any]] = {
    "plain": {},
    "bytes": {"normalize": False, "min_scale": 0.5},
    "bicubic": {"interpolation": "bicubic", "dtype": torch.bfloat16},
    "random": {"interpolation": "random", "color_jitter": 0.4, "random_erasing": 0.5, "views": 2},
    "squash": {"resize_mode": "squash", "weights": "balanced", "mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
    "pad": {"resize_mode": "pad", "classes": ["cat", "ant"], "fraction": 0.7},
    "rank": {"rank": 1, "world_size": 2, "drop_last": True},
    "device": {"loader": "device"},
    "val": {"split": "val"},
    "val-rect": {"split": "val", "rect": True, "source": "full"},
    "val-bicubic": {"split": "val", "interpolation": "bicubic", "crop_pct": 0.95},
    "val-squash": {"split": "val", "resize_mode": "squash"},
    "val-pad": {"split": "val", "resize_mode": "pad"},
}
# fmt: on
STORES = {
    "jpeg": ("pictures", "--encoding", "jpeg", "--val-encoding", "jpeg"),
    "blocks": ("pictures", "--encoding", "blocks", "--val-encoding", "blocks"),
    "raw": ("pictures", "--encoding", "raw", "--val-encoding", "raw"),
    "val-fraction": ("pictures/train", "--val-fraction", "0.3", "--seed", "5"),
}


def digest(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        content = value.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return digest([str(value.dtype), list(value.shape), digest(content)])
    if isinstance(value, np.ndarray):
        return digest([str(value.dtype), value.shape, digest(value.tobytes())])
    if not isinstance(value, bytes):
        value = json.dumps(value, sort_keys=True, default=digest_of_array).encode()
    return hashlib.sha256(value).hexdigest()


def digest_of_array(value: Any) -> str:
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise TypeError(f"Cannot digest a {type(value).__name__}.")
    return digest(value)


def flattened(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping) and tree:
        for key, value in tree.items():
            yield from flattened(value, f"{path} > {key}" if path else key)
    else:
        yield path, tree


def differences(recorded: Findings, found: Findings) -> list[str]:
    # As JSON, so that a tuple is a list, and 1 is neither 1.0 nor true.
    old, new = ({path: json.dumps(value) for path, value in flattened(tree)} for tree in (recorded, found))
    return [
        f"{path}: was {old.get(path, ABSENT)}, now {new.get(path, ABSENT)}"
        for path in sorted(old | new)
        if old.get(path) != new.get(path)
    ]


def key_paths(tree: Any, path: str = "") -> set[str]:
    if isinstance(tree, list):
        return {found for item in tree for found in key_paths(item, path)}
    if isinstance(tree, dict):
        return {found for key, value in tree.items() for found in {path + key} | key_paths(value, f"{path}{key}.")}
    return set()


def command(*words: str) -> str:
    """Run a command in this process, and return what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = app(list(words), prog_name="fastimagenet", standalone_mode=False)
    if status:
        raise RuntimeError(f"fastimagenet {' '.join(words)} ended with status {status}.")
    return printed.getvalue()


@cache
def draw_pictures() -> None:
    random = np.random.default_rng(SEED)
    for label, name in enumerate(CLASSES):
        colour = random.integers(0, 128, 3)
        for split, count in (("train", 6 + label), ("val", 3)):
            folder = Path("pictures", split, name)
            folder.mkdir(parents=True)
            for number in range(count):
                width, height = (int(side) for side in random.integers(44, 84, 2))
                coarse = Image.fromarray((colour + random.integers(0, 100, (5, 5, 3))).astype(np.uint8))
                grain = random.integers(0, 28, (height, width, 3), np.uint8)
                picture = Image.fromarray(np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR)) + grain)
                save_picture(picture, folder / str(number), kind=(label + number) % 8)


def save_picture(picture: Image.Image, stem: Path, kind: int) -> None:
    exif = Image.Exif()
    if kind == 0:
        picture.putalpha(picture.getchannel("G"))
    elif kind == 2:
        picture = picture.convert("L")
    elif kind == 3:
        exif[0x0112] = 6  # the orientation: a quarter turn
    picture.save(stem.with_suffix(".png" if kind < 2 else ".jpg"), exif=exif, progressive=kind == 4)


@cache
def store(name: str) -> str:
    draw_pictures()
    source, *options = STORES[name]
    out = f"stores/{name}"
    sizes = ("--sizes", "24,40", "--val-sizes", "full")
    command("prep", "resize-imagenet", source, out, *sizes, "--workers", "1", *options)
    return out


def train(name: str, recipe: fi.Recipe, encoding: str = "jpeg") -> str:
    out = f"runs/{name}"
    # Without half_on_cpu, a timed trial would choose the precision.
    with contextlib.redirect_stdout(io.StringIO()):
        fi.train(store(encoding), recipe, out, seed=SEED, device="cpu", workers=1, half_on_cpu=True, log_every=2)
    return out


@cache
def run(name: str) -> str:
    if "runs/sgd" in RUNS[name].values():
        run("sgd")
    return train(name, fi.Recipe(**BASE_RECIPE | RUNS[name]), "blocks" if name == "adamw" else "jpeg")


def read_tensors(path: Path) -> Findings:
    groups: dict[str, Findings] = {}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        for name in file.keys():  # noqa: SIM118, since it is no dict
            groups.setdefault(name.partition(".")[0], {})[name] = file.get_tensor(name)
    position = json.loads(metadata.get("position", "{}"))
    return {
        "tensors": {group: digest(tensors) for group, tensors in groups.items()},
        "metadata keys": sorted(metadata),
        "description": json.loads(metadata.get("fastimagenet", "{}")),
        "trained on": digest(metadata.get("fastimagenet_trained_on")),
        "inputs": digest(json.loads(metadata.get("fastimagenet_inputs", "{}"))),
        "position keys": sorted(key_paths(position)),
    }


def read_metrics(path: Path) -> Findings:
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    untimed = sorted({key for line in lines for key in line} - TIMED_KEYS)
    return {"keys": sorted(key_paths(lines))} | {key: digest([line.get(key) for line in lines]) for key in untimed}


def read_file(path: Path) -> Any:
    """Return what a file holds, less the times and what describes the machine or the source."""
    if path.suffix == ".safetensors":
        return read_tensors(path)
    if path.suffix == ".pth":
        return digest(torch.load(path))
    if path.suffix == ".onnx":
        return read_onnx(path)
    if path.name == "metrics.jsonl":
        return read_metrics(path)
    if path.name == "log.tsv":
        return [[epoch, *scores] for epoch, _, *scores in map(str.split, path.read_text().splitlines())]
    if path.name == "run.json":
        content = json.loads(path.read_text())
        inputs = {key: digest(value) for key, value in content.items() if key not in ("starts", "checksum")}
        return inputs | {"keys": sorted(key_paths(content))}
    if path.name == "store.json":
        content = json.loads(path.read_text())
        return content | {"source": os.path.relpath(content["source"]), "checksum": "checksum" in content}
    if path.name == ".lock":
        return "present"
    return digest(path.read_bytes())


def read_folder(folder: str) -> Findings:
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): read_file(path) for path in files}


def store_case(name: str) -> Findings:
    return read_folder(store(name))


def loader_case(encoding: str) -> Findings:
    found: Findings = {}
    for name, options in LOADERS.items():
        loader = fi.Loader(store(encoding), size=32, batch=8, workers=1, seed=SEED, indices=True, **options)
        found[name] = [digest([digest(tuple(batch)) for batch in loader]) for _epoch in range(2)]
    return found | {"attributes": public_names(loader)}


def training_case(name: str) -> Findings:
    return read_folder(run(name))


def resumed_case() -> Findings:
    recipe = fi.Recipe(**BASE_RECIPE | RUNS["adamw"], callbacks=["own_code:Interrupt"])
    try:
        train("resumed", recipe)
    except fi.StoppedError:
        stopped = read_folder("runs/resumed")
    else:
        raise RuntimeError("The run was not stopped.")
    return {"stopped": stopped, "finished": read_folder(train("resumed", recipe))}


def two_ranks_case() -> Findings:
    Path("two-ranks.toml").write_text(
        f'arch = "{TINY}"\nranks = 4\nprecision = "bf16"\nema = 0.9\nmixup = 0.2\nclip_grad = 0.5\n'
        "[[phase]]\nepochs = 2\nsize = [16, 32]\nsource = 40\nbatch = 4\nlr = 0.1\nrect_val = true\n"
    )
    launch = ("launch", "one-machine", "--procs", "2", store("raw"), "--schedule", "two-ranks.toml")
    options = ("--out", "runs/two-ranks", "--seed", str(SEED), "--workers", "1", "--half-on-cpu", "--log-every", "2")
    ended = subprocess.run([sys.executable, "-m", "fastimagenet", *launch, *options], capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(ended.stderr)
    return read_folder("runs/two-ranks")


def evaluate_case() -> Findings:
    variants = {
        "as trained": ("sgd", "--per-class"),
        "flipped": ("adamw", "--calibration", "--flip-average", "--size", "40", "--source", "full", "--rect"),
        "bf16": ("lars-bf16", "--calibration", "--precision", "bf16", "--interpolation", "bicubic", "--no-rect"),
        "subset": ("fine-tune", "--per-class"),
    }
    common = ("evaluate", store("jpeg"), "--arch", TINY, "--device", "cpu", "--workers", "1", "--json")
    return {
        variant: json.loads(command(*common, "--weights", run(name), *options))
        for variant, (name, *options) in variants.items()
    }


def predict_case() -> Findings:
    found: Findings = {}
    common = ("--weights", run("sgd"), "--arch", TINY, "--device", "cpu", "--workers", "1", "--json")
    for name, pictures in (("files", "pictures/val"), ("store", store("jpeg"))):
        files = {kind: f"{name}-{kind}.npz" for kind in ("logits", "features")}
        printed = command("predict", pictures, *common, "--logits", files["logits"], "--features", files["features"])
        arrays = {kind: digest(dict(np.load(file))) for kind, file in files.items()}
        found[name] = {"printed": digest(printed)} | arrays
    network = fi.load_model(run("muon"), arch=TINY)
    image = network.preprocess(Image.open("pictures/val/fox/0.jpg"))
    return found | {"load_model": {"input": digest(image), "output": digest(network(image[None]))}}


def export_case() -> Findings:
    for name, options in {"adamw": ("--arch", TINY), "torchvision": (), "timm": ()}.items():
        command("export", run(name), "--out", f"exports/{name}", *options)
    return read_folder("exports")


def onnx_case() -> Findings:
    command("export", run("sgd"), "--out", "onnx-export", "--arch", TINY, "--onnx")
    return read_folder("onnx-export")


def read_onnx(path: Path) -> Findings:
    """Leave out the nodes' metadata, which has lines of the source."""
    import onnx

    model = onnx.load(path)
    return {
        "operations": digest([node.op_type for node in model.graph.node]),
        "weights": digest([onnx.numpy_helper.to_array(each) for each in model.graph.initializer]),
        "inputs and outputs": [each.name for each in (*model.graph.input, *model.graph.output)],
        "metadata": {each.key: digest(each.value) for each in model.metadata_props},
    }


def public_names(thing: Any) -> list[str]:
    return [name for name in dir(thing) if not name.startswith("_")]


def describe_command(node: Any) -> Findings:
    found: Findings = {"arguments": [each.metavar for each in node.params if each.param_type_name == "argument"]}
    for each in node.params:
        traits = {trait: getattr(each, trait) for trait in ("default", "required", "nargs", "multiple", "min", "max")}
        traits["type or choices"] = each.type_descriptor.annotation
        name = each.metavar if each.param_type_name == "argument" else "/".join(each.opts + each.secondary_opts)
        found[name or each.name] = {key: repr(value) for key, value in traits.items() if value is not None}
    return found | {name: describe_command(child) for name, child in getattr(node, "commands", {}).items()}


def describe_function(function: Callable[..., Any]) -> Findings:
    parameters = inspect.signature(function).parameters.values()
    found: Findings = {"by position": [each.name for each in parameters if each.kind < each.KEYWORD_ONLY]}
    for each in parameters:
        if each.kind == each.VAR_KEYWORD and typing.get_origin(each.annotation) is typing.Unpack:
            found[f"**{each.name}"] = sorted(typing.get_args(each.annotation)[0].__annotations__)
        else:
            found[each.name] = each.kind.description if each.default is each.empty else repr(each.default)
    return found


def describe_class(public: type) -> Findings:
    fields = [field.name for field in dataclasses.fields(public)] if dataclasses.is_dataclass(public) else []
    found: Findings = dict.fromkeys([*fields, *public_names(public)], "attribute")
    for name in ["__init__", "__iter__", "__len__", "__enter__", *found]:
        member = inspect.getattr_static(public, name, None)
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            found[name] = describe_function(function)
    return found | {"is a": [base.__name__ for base in public.__mro__[1:] if base.__name__ in fi.__all__]}


def interface_case() -> Findings:
    public = {name: getattr(fi, name) for name in fi.__all__}
    built_in = [each["name"] for each in json.loads(command("schedule", "list", "--json"))]
    least = fi.Recipe(phases=[{"epochs": 1, "size": 64, "batch": 32, "lr": 0.1}])
    return {
        "commands": describe_command(typer.main.get_command(app)),
        "recipe defaults": describe_recipe(least),
        "recipes": {name: describe_recipe(fi.Recipe.load(name)) for name in built_in},
        "plans": {name: digest(json.loads(command("schedule", "show", name, "--json"))) for name in built_in},
        "names": sorted(public),
        "functions": {name: describe_function(each) for name, each in public.items() if inspect.isfunction(each)},
        "classes": {name: describe_class(each) for name, each in public.items() if inspect.isclass(each)},
    }


def describe_recipe(recipe: fi.Recipe) -> Findings:
    keys = recipe.model_dump(mode="json")
    return keys | {"phases": {str(number): phase for number, phase in enumerate(keys["phases"], 1)}}


CASES: dict[str, Callable[[], Findings]] = {
    "interface": interface_case,
    **{f"store-{name}": partial(store_case, name) for name in STORES},
    **{f"loader-{encoding}": partial(loader_case, encoding) for encoding in ("jpeg", "blocks", "raw")},
    **{f"train-{name}": partial(training_case, name) for name in RUNS},
    "train-resumed": resumed_case,
    "train-two-ranks": two_ranks_case,
    "evaluate": evaluate_case,
    "predict": predict_case,
    "export": export_case,
    "onnx": onnx_case,
}


@contextlib.contextmanager
def workplace() -> Iterator[None]:
    """Work in an empty folder, on one thread, since the number of threads changes how sums are rounded."""
    package_parent = str(Path(fi.__file__).resolve().parents[1])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("own_code.py").write_text(OWN_CODE)
        sys.path.insert(0, folder)
        os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", PYTHONPATH=package_parent)
        torch.set_num_threads(1)
        logging.basicConfig(level=logging.ERROR)
        yield


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"a case, or the start of some: {', '.join(CASES)}")
    arguments = parser.parse_args()
    for start in arguments.names:
        if not any(name.startswith(start) for name in CASES):
            parser.error(f"no case begins with {start!r}. They are: {', '.join(CASES)}")
    comparing = arguments.action == "compare"
    if comparing and not arguments.file.exists():
        parser.error(f"{arguments.file} does not exist. Record it first.")
    recorded = json.loads(arguments.file.read_text()) if arguments.file.exists() else {}
    names = [name for name in CASES if name.startswith(tuple(arguments.names) or "")]

    print(f"Running {Path(fi.__file__).parent}")
    found, changed = {}, []
    with workplace():
        for name in names:
            began = time.monotonic()
            found[name] = CASES[name]()
            lines = differences(recorded.get(name, {"the case": ABSENT}), found[name]) if comparing else []
            verdict = "DIFFERS" if lines else "same" if comparing else "recorded"
            print(f"{name:24}{time.monotonic() - began:5.1f} s  {verdict}", *lines, sep="\n    ", flush=True)
            if lines:
                changed.append(name)
    if comparing:
        print(f"{len(changed)} of {len(names)} cases differ.", *changed)
    else:
        arguments.file.write_text(json.dumps(recorded | found, indent=1))
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
