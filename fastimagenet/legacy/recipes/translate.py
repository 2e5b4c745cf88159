"""From the 2018 flags to a recipe."""

from collections.abc import Sequence
from typing import Any

import tomli_w

from fastimagenet.legacy.recipes.flags import Flags
from fastimagenet.legacy.recipes.listed_phases import listed_phases
from fastimagenet.legacy.recipes.three_stages import three_stages
from fastimagenet.legacy.recipes.timeline import Timeline
from fastimagenet.schedule.load import RecipeError, parse_recipe
from fastimagenet.schedule.recipe import Recipe

_REPLACED_BY_PHASES = (
    *("epochs", "lr", "lr_sched", "resize_sched", "batch_size", "batch_sched"),
    *("lr_linear_scale", "val_ar", "use_352_folder"),
)


def translate(flags: Flags, ranks: int, overrides: Sequence[str] = ()) -> tuple[Recipe, list[str]]:
    """The recipe that `flags` stood for on `ranks` GPUs, and notes on what their author may not expect."""
    notes: list[str] = []
    table: dict[str, Any] = {
        "arch": "resnet50" if flags.arch is None else flags.arch,
        "ranks": ranks,
        "init_bn0": flags.init_bn0,
        "no_bn_wd": flags.no_bn_wd,
        "momentum": flags.momentum,
        "weight_decay": flags.weight_decay,
        "phase": _timeline(flags, ranks, notes).phases(),
        **_precision(flags, notes),
    }
    if flags.pretrained:
        table["pretrained"] = True
    return parse_recipe(tomli_w.dumps(table), "The command line", overrides), notes


def _timeline(flags: Flags, ranks: int, notes: list[str]) -> Timeline:
    if flags.phases is None:
        return three_stages(flags, ranks, notes)
    if rivals := [f"--{name.replace('_', '-')}" for name in _REPLACED_BY_PHASES if getattr(flags, name) is not None]:
        raise RecipeError(f"--phases is the whole schedule, so {', '.join(rivals)} would be lost. Leave one side out.")
    return listed_phases(flags.phases, notes)


def _precision(flags: Flags, notes: list[str]) -> dict[str, Any]:
    scale = flags.loss_scale
    if not flags.fp16:
        if scale is not None:
            notes.append("--loss-scale has no effect without --fp16.")
        return {"precision": "fp32"}
    if scale is None and flags.phases is None:
        scale = 1.0
        notes.append("The loss scale is 1, the default before --phases. The logged runs gave --loss-scale 512 or 1024.")
    return {"precision": "fp16", "loss_scale": 1024.0 if scale is None else scale}
