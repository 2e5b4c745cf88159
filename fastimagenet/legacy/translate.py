"""From the 2018 flags to a recipe."""

import math
from argparse import Namespace
from dataclasses import replace
from typing import Any

import tomli_w

from fastimagenet.legacy.phases import MAX_EPOCHS, ImageSettings, Rate, Timeline, listed_phases
from fastimagenet.options import flag_of
from fastimagenet.recipe.keys import RecipeError
from fastimagenet.recipe.recipe import Recipe, parse_recipe

DEFAULT_EPOCHS = 45
DEFAULT_LR = 0.1
DEFAULT_LR_SCHED = "0.1,0.47,0.78,0.95"
DEFAULT_RESIZE_SCHED = "0.4,0.92"
DEFAULT_BATCH = 192
LAST_STAGE_BATCH = 128
GENTLER_FROM_RANKS = 64
_REPLACED_BY_PHASES = (
    *("epochs", "lr", "lr_sched", "resize_sched", "batch_size", "batch_sched"),
    *("lr_linear_scale", "val_ar", "use_352_folder"),
)


def translate(flags: Namespace, ranks: int) -> tuple[Recipe, list[str]]:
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
    if flags.pretrained and (flags.print_schedule or not flags.evaluate):  # or it names what to score
        table["pretrained"] = True
    return parse_recipe(tomli_w.dumps(table), "The command line", flags.overrides), notes


def _timeline(flags: Namespace, ranks: int, notes: list[str]) -> Timeline:
    if flags.phases is None:
        return _three_stages(flags, ranks, notes)
    if rivals := [flag_of(name) for name in _REPLACED_BY_PHASES if getattr(flags, name) is not None]:
        raise RecipeError(f"--phases is the whole schedule, so {', '.join(rivals)} would be lost. Leave one side out.")
    return listed_phases(flags.phases, notes)


def _precision(flags: Namespace, notes: list[str]) -> dict[str, Any]:
    scale = flags.loss_scale
    if not flags.fp16:
        if scale is not None:
            notes.append("--loss-scale has no effect without --fp16.")
        return {"precision": "fp32"}
    if scale is None and flags.phases is None:
        scale = 1.0
        notes.append("The loss scale is 1, the default before --phases. The logged runs gave --loss-scale 512 or 1024.")
    return {"precision": "fp16", "loss_scale": 1024.0 if scale is None else scale}


def _three_stages(flags: Namespace, ranks: int, notes: list[str]) -> Timeline:
    epochs = DEFAULT_EPOCHS if flags.epochs is None else flags.epochs
    if not 1 <= epochs <= MAX_EPOCHS:
        raise RecipeError(f"--epochs cannot be {epochs}. Give a whole number from 1 to {MAX_EPOCHS}.")
    return Timeline(epochs, _stages(flags, epochs, notes), _rates(flags, epochs, ranks, notes))


def _stages(flags: Namespace, epochs: int, notes: list[str]) -> list[ImageSettings]:
    text = DEFAULT_RESIZE_SCHED if flags.resize_sched is None else flags.resize_sched
    marks = _rising(text)
    if len(marks) == 2 and marks[-1] <= 1:
        middle, last = (int(epochs * mark + 0.5) for mark in marks)
    elif len(marks) == 3 and marks[0] == 0 and _are_epochs(marks, epochs):
        _, middle, last = map(int, marks)
    else:
        raise RecipeError(
            f"--resize-sched cannot be {text!r}. Give two rising fractions of the run, such as "
            f"{DEFAULT_RESIZE_SCHED}, or the first epochs of the three sizes, such as 0,18,41, up to --epochs."
        )
    batches = _batches(flags)
    stages = [
        ImageSettings(0, 128, batches[0], source=160, val_source=160),
        ImageSettings(middle, 224, batches[1]),
        ImageSettings(last, 288, batches[2], min_scale=0.5, rect_val=bool(flags.val_ar)),
    ]
    if flags.use_352_folder:
        stages[1] = replace(stages[1], source=352, min_scale=0.086)
    if flags.lr_linear_scale:
        stages = [replace(stage, rate_factor=stage.batch / batches[0]) for stage in stages]
    if last == epochs and flags.val_ar:
        notes.append("--val-ar has no effect: it is for the 288-pixel stage, which this run does not reach.")
    if last < epochs and flags.batch_size is not None and "," not in flags.batch_size and batches[1] < batches[2]:
        notes.append(
            f"As in 2018, the 288-pixel stage has a batch of {LAST_STAGE_BATCH} whatever --batch-size says. "
            f"--batch-sched {batches[0]} keeps one batch throughout."
        )
    return stages


def _batches(flags: Namespace) -> list[int]:
    if flags.batch_sched is not None and flags.batch_size is not None:
        raise RecipeError("--batch-size and --batch-sched both set the batch. Give one of them.")
    flag, text = (
        ("--batch-size", flags.batch_size) if flags.batch_sched is None else ("--batch-sched", flags.batch_sched)
    )
    numbers = [DEFAULT_BATCH] if text is None else _numbers(text)
    if len(numbers) not in (1, 3) or not all(number >= 1 and number == int(number) for number in numbers):
        raise RecipeError(
            f"{flag} cannot be {text!r}. Give the images a GPU as one whole number, or as one for each size, "
            "such as 512,192,128."
        )
    batches = [int(number) for number in numbers]
    if len(batches) == 3:  # also after -b, which came to mean --batch-sched
        return batches
    return batches * 3 if flag == "--batch-sched" else [*batches * 2, LAST_STAGE_BATCH]


def _rates(flags: Namespace, epochs: int, ranks: int, notes: list[str]) -> list[Rate]:
    lr = DEFAULT_LR if flags.lr is None else flags.lr
    if not 0 <= lr < math.inf:
        raise RecipeError(f"--lr cannot be {lr}. Give a number that is 0 or more.")
    text = DEFAULT_LR_SCHED if flags.lr_sched is None else flags.lr_sched
    marks = _rising(text)
    if len(marks) == 4 and marks[-1] <= 1:
        # The warm-up ends at a whole epoch, and its slope comes from the unrounded one.
        starts = [int(epochs * mark + 0.5) for mark in marks]
        span = epochs * marks[0] + 0.5
    elif len(marks) == 4 and marks[0] >= 1 and _are_epochs(marks, epochs):
        starts = [int(mark) + 1 for mark in marks]
        span = marks[0]
        notes.append(f"--lr-sched {text} is read as the last epoch of each rate, counted from 0.")
    else:
        raise RecipeError(
            f"--lr-sched cannot be {text!r}. Give the end of the warm-up and the three drops as four rising "
            f"fractions of the run, such as {DEFAULT_LR_SCHED}, or as epochs, such as 5,21,35,43, up to --epochs."
        )
    if flags.init_bn0:
        first = lr * (0.75 if ranks >= GENTLER_FROM_RANKS else 1)
        warm_up = Rate(0, first, slope=first / span)
    else:
        first = (lr - lr / span) / span
        warm_up = Rate(0, first, slope=first)
    return [warm_up, *(Rate(start, lr / 10**drops) for drops, start in enumerate(starts))]


def _numbers(text: str) -> list[float]:
    """Return the numbers in a list, or nothing unless all are finite and not negative."""
    try:
        numbers = [float(word) for word in text.split(",")]
    except ValueError:
        return []
    return numbers if all(0 <= number < math.inf for number in numbers) else []


def _rising(text: str) -> list[float]:
    numbers = _numbers(text)
    return numbers if numbers == sorted(numbers) else []


def _are_epochs(marks: list[float], epochs: int) -> bool:
    return all(mark.is_integer() and mark <= epochs for mark in marks)
