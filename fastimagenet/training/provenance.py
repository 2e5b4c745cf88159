"""What run.json records: the inputs that a run began with, to which every later start is held, and each start."""

import datetime
import json
import logging
import os
import platform
import shlex
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from importlib import metadata
from operator import or_
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.cuda.nccl
from torch import nn

from fastimagenet import __version__
from fastimagenet.data.loader.renderer import Renderer
from fastimagenet.data.sources import imagenet
from fastimagenet.data.store.format import MANIFEST_NAME
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import leaving_out, subset, whole_of
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError
from fastimagenet.models.counting import count_network
from fastimagenet.models.initialise import remember
from fastimagenet.options import Options
from fastimagenet.recipe import Epoch, Recipe, dump_recipe
from fastimagenet.runs.inputs import CONTINUED, Code, Inputs, ReadWeights, RunInfo, short_digest
from fastimagenet.runs.locate import absolute, local_path_of
from fastimagenet.runs.origin import Origin, TrainedOn, is_there, read_origin, weights_named_in, without_seen
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.checkpoint import SavedRun, checkpoint_to_continue
from fastimagenet.training.data import choose_sizes
from fastimagenet.training.step.step import Step
from fastimagenet.user_code import is_reference
from fastimagenet.utils.limits import available_cpus

# torch seeds itself with 64 random bits, and people choose smaller numbers.
_LARGEST_CHOSEN_SEED = 2**48

Value = TypeVar("Value")

log = logging.getLogger(__name__)


def info_for(
    folder: RunFolder,
    recipe: Recipe,
    store: Store,
    seed: int | None,
    continue_from: str | Path | None,
    schedule_arguments: Sequence[str],
) -> RunInfo:
    """Return the record in `folder` if it is of the run that the command asks for, or else begin one."""
    parent = absolute(str(continue_from)) if continue_from else None
    if info := folder.read_info():
        info.require_same(folder.name, recipe, seed, store.fingerprint)
        if parent not in (None, info.continued_from):
            raise UserError(f"{folder.name} holds a run that did not begin at {parent}. Choose another --out.")
        return info
    if (folder.root / MANIFEST_NAME).exists():
        raise UserError(f"{folder.name} is a packed store. Give the run a folder of its own as --out.")
    return RunInfo(
        recipe=dump_recipe(recipe),
        seed=_seed_of(parent) if seed is None else seed,
        data_fingerprint=store.fingerprint,
        sources=choose_sizes(store, recipe, shlex.join(["--for", *schedule_arguments])),
        continued_from=parent,
        holdout_by=store.manifest.holdout_by if recipe.holdout else "position",
    )


def record_inputs(
    saved: SavedRun, recipe: Recipe, store: Store, code: dict[str, Code], in_code: dict[str, Origin], world: World
) -> tuple[Store, dict[str, Any]]:
    """Complete the record in `saved`, or refuse inputs that differ from it. The first rank does the work for all.

    Return the store without the validation images that the run's weights have trained on, and the fields of
    `Description` that hold the record.
    """
    info = saved.info
    # Only the ranks with a folder have compared their store with it, and a machine may have a store of its own.
    world.from_each(lambda: info.require_same("--out", recipe, info.seed, store.fingerprint))
    if recipe.holdout and info.holdout_by != store.manifest.holdout_by:
        store = subset(whole_of(store), store.classes, recipe.fraction, recipe.holdout, info.holdout_by)
    if info.continued_from and not saved.has_work:
        parent = info.continued_from
        saved.checkpoint = _from_main(world, lambda: checkpoint_to_continue(parent, recipe, store.classes))
    origins = _read_origins(saved, recipe, world) | in_code
    if saved.has_work:
        _from_main(world, lambda: _require_same_inputs(saved, code, origins))
    if saved.finished:
        return store, {}
    saved.info, trained_on, scored, keeps_table = _from_main(
        world, lambda: _complete(saved, recipe, store, code, origins)
    )
    if not keeps_table:
        log.info("The checkpoint's table may be of other images than this run scores, so the table starts afresh.")
        saved.position.rows.clear()
    store = leaving_out(store, ~np.isin(_validation_images(store), scored))

    def require_same_images() -> None:
        if short_digest(_validation_images(store).data) != saved.info.scored:
            raise UserError(
                f"{saved.name} holds a run that scores other images than {store.root} would give it. "
                "Use the store that the run began with, or choose another --out."
            )

    world.from_each(require_same_images)
    return store, {"trained_on": trained_on, "inputs": json.dumps(saved.info.inputs().model_dump())}


def remember_shared_layers(network: nn.Module, recipe: Recipe, out: str, record: Mapping[str, Any]) -> None:
    """A network function may have given the run layers that the program keeps, and that have now been trained."""
    if is_reference(recipe.arch):
        origin = ReadWeights(name=out, digest=short_digest(record["inputs"]))
        trained = (each for each in network.parameters() if each.requires_grad)
        remember(trained, Origin(origin, TrainedOn.decode(record["trained_on"])[0]))


def _from_main(world: World, produce: Callable[[], Value]) -> Value:
    """Run `produce` on the first rank. All get its result, which may be too large to gather, or its UserError."""
    made: list[Value] = []
    world.from_each(lambda: made.append(produce()) if world.is_main else None)
    return world.from_rank(0, made)[0]


def _seed_of(parent: str | None) -> int:
    if not (parent and is_there(parent)):
        return 0
    origin = read_origin(parent)
    if origin.record.inputs:
        return origin.record.inputs.seed
    if origin.unrecorded:
        log.warning("%s does not say its seed, so this run has seed 0. --seed changes that.", origin.record.name)
    return 0


def _read_origins(saved: SavedRun, recipe: Recipe, world: World) -> dict[str, Origin]:
    """Return, on the first rank, the weights that the run reads. Those that it only starts from may be gone later."""
    parent = saved.info.continued_from
    named = weights_named_in(recipe, continues=bool(parent))
    if parent and (local_path_of(parent) or not saved.has_work):  # later, it is not worth a download
        named[CONTINUED] = parent
    origins: dict[str, Origin] = {}

    def read() -> str | None:
        for role, name in named.items():
            if (world.is_main or role == "teacher") and is_there(name):
                origins[role] = read_origin(name)
        return origins["teacher"].record.digest if "teacher" in origins else None

    if len(set(world.from_each(read)) - {None}) > 1:
        raise UserError(f"The machines have different files as the teacher {recipe.teacher}. Give all the same one.")
    return origins


def _require_same_inputs(saved: SavedRun, code: Mapping[str, Code], origins: Mapping[str, Origin]) -> None:
    info = saved.info
    # A start that has no checkpoint to go on from makes the record anew.
    began: dict[str, Any] = next((each for each in reversed(info.starts) if "process" in each), {})
    same_process = began.get("process") == _this_process()
    changes = list(info.changes_to(code, {role: each.record for role, each in origins.items()}, same_process))
    # Weights that an unseeded program draws differ each time that it starts, and are no input.
    was_seeded = began.get("torch_seed", _LARGEST_CHOSEN_SEED) < _LARGEST_CHOSEN_SEED
    if was_seeded or (saved.finished and same_process):
        recorded = info.code or {}
        redrawn = [name for name in recorded if recorded[name].initial_weights != code[name].initial_weights]
        changes = changes or [f"the initial weights ({name})" for name in redrawn]
    if not changes:
        return
    remedy = "Restore that, or choose another --out."
    if saved.checkpoint_name and not saved.finished:
        remedy += f" To go on from there with the change, add:\n  --continue-from {shlex.quote(saved.checkpoint_name)}"
    raise UserError(
        f"{saved.name} holds a run whose inputs have changed since it began: {'; '.join(changes)}. {remedy}"
    )


def _complete(
    saved: SavedRun, recipe: Recipe, store: Store, code: dict[str, Code], origins: Mapping[str, Origin]
) -> tuple[RunInfo, str, np.ndarray, bool]:
    """Return the record, the images trained on, those to score, and whether the checkpoint's table is of those."""
    info = saved.info
    info.on_imagenet = is_imagenet(store)
    begins = not saved.has_work
    holds_out = bool(recipe.holdout)
    inherited = saved.checkpoint.description.trained_on if saved.checkpoint and not begins else ""
    unseen = store
    if begins:
        unseen, info.left_out = without_seen(store, origins.values(), holds_out)
    elif info.left_out:  # the weights that it began with may be gone, and its own know all that they did
        unseen = leaving_out(store, TrainedOn.decode(inherited)[0].among_validation(store))
    scored = _validation_images(unseen)
    if info.left_out:
        log.info(
            "Scoring %s images, and leaving out %s that the weights that this run reads have trained on.",
            *(f"{len(scored):,}", f"{info.left_out:,}"),
        )
    if begins or info.scored is None:
        info.scored = short_digest(scored.data)
    if begins or info.code is None:
        info.code = code
        info.weights = {role: each.record for role, each in origins.items()}
    keeps_table = not (begins and CONTINUED in origins) or _scores_alike(origins[CONTINUED].record.inputs, info, recipe)
    # A run whose files list no images goes on, whatever can be known of the weights that it began with.
    seen = (each.images_for(store, holds_out) for each in origins.values() if each.trained_on or begins)
    return info, inherited or reduce(or_, seen, TrainedOn.of(store)).encode(store.fingerprint), scored, keeps_table


def is_imagenet(store: Store) -> bool:
    """This goes by counts and not by labels, since wrong labels are what a published curve should expose."""
    has_all = all(store.split(split).images == images for split, images in imagenet.IMAGES.items())
    has_own_validation = not store.manifest.reading.val_fraction
    is_usual = has_all and has_own_validation and not store.multi_label
    return is_usual and imagenet.has_imagenet_classes(store.classes, from_imagenet=True)


def _validation_images(store: Store) -> np.ndarray:
    return store.indices("val", np.arange(store.split("val").images)).astype("<i8")


def _scores_alike(earlier: Inputs | None, now: Inputs, recipe: Recipe) -> bool:
    if earlier is None or earlier.data_fingerprint != now.data_fingerprint:
        return False
    if earlier.scored:
        return earlier.scored == now.scored
    return not now.left_out and (not recipe.holdout or earlier.holdout_by == now.holdout_by)


# Each start, with its command, versions and hardware.


def describe_start(
    world: World, options: Options, dtype: torch.dtype, renderer: Renderer, path: dict[str, Any]
) -> dict[str, Any]:
    return {
        "id": uuid.uuid4().hex[:16],
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": shlex.join([_program(), *sys.argv[1:]]),
        "versions": library_versions(world.device),
        "hardware": {
            "host": platform.node(),
            "device": describe_device(world.device),
            "processes": world.size,
            "cpus": available_cpus(),
            "threads": torch.get_num_threads(),
        },
        "settings": {
            "dtype": str(dtype).removeprefix("torch."),
            "loader": options.loader,
            "workers": renderer.workers,
            "compile": options.compile,
            "cuda_graphs": path["captured"],
        },
        "step": path,
    }


def describe_work(step: Step, epochs: Sequence[Epoch]) -> dict[str, Any]:
    """Return what reports cannot work out without torch or the store."""
    with step.trial():
        network = count_network(step.network, epochs[-1].phase.val_size, step.dtype, step.world.device)
    return {"network": network, "steps_per_epoch": [epoch.steps for epoch in epochs if not epoch.number_in_phase]}


def describe_beginning(saved: SavedRun, world: World) -> dict[str, Any]:
    """Return what a start adds if it begins the run. Call this while torch's seed is as the program left it."""
    torch_seed = world.from_rank(0, torch.initial_seed())
    return {} if saved.has_work else {"process": _this_process(), "torch_seed": torch_seed}


def _this_process() -> str:
    return f"{os.getpid()} {psutil.Process().create_time():.2f}"


def dtype_of_last_start(starts: Sequence[Mapping[str, Any]]) -> torch.dtype | None:
    name = starts[-1].get("settings", {}).get("dtype") if starts else None
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(name or "")


def _program() -> str:
    return "fastimagenet" if Path(sys.argv[0]).name in ("fastimagenet", "__main__.py") else sys.argv[0]


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"


def library_versions(device: torch.device) -> dict[str, Any]:
    versions: dict[str, Any] = {"fastimagenet": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("torch", "torchvision", "numpy", "numba", "pillow")}
    if device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version(), "nccl": nccl}
    return versions
