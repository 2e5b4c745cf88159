"""Checking a recipe's keys, from a file or from Python, with errors that name the place and the remedy."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from fastimagenet.errors import did_you_mean
from fastimagenet.files import user_path
from fastimagenet.schedule.checks import contradictions
from fastimagenet.schedule.recipe import Phase, Recipe, RecipeError

PHASE_KEYS = [key for key in Phase.model_fields if key != "start_size"]  # that is written as size = [first, last]
TOP_KEYS = [key for key in Recipe.model_fields if key != "phases"]
TABLE_KEYS = ("arch_options", "optimizer_options")
# What these keys follow until a recipe sets them, in the order in which they are filled.
FOLLOWS = {"source": "size", "val_size": "size", "val_source": "source"}
_FIRST_WORD = re.compile(r'^[ \t]*(?:"([^"\n]+)"|(\S+))', re.MULTILINE)
# Names that other tools use, which no spelling check would connect with ours.
_KNOWN_AS = {
    "learning_rate": "lr",
    "bs": "batch",
    "wd": "weight_decay",
    "model": "arch",
    "gpus": "ranks",
    "sz": "size",
    "scheduler": "lr_shape",
    "sched": "lr_shape",
    "lr_schedule": "lr_shape",
    "milestones": "lr_steps",
    "gamma": "lr_step_factor",
    "min_lr": "lr_floor",
    "tta": "flip_average",
    "target": "stop_at",
    "grad_clip": "clip_grad",
    "ema_decay": "ema",
    "opt": "optimizer",
    "aa": "randaugment",
    "batch_size": "batch",
    "image_size": "size",
    "img_size": "size",
    "warmup": "warmup_epochs",
    "smoothing": "label_smoothing",
    "stochastic_depth": "drop_path",
    "stochastic_depth_prob": "drop_path",
    "drop_rate": "arch_options",
    "dropout": "arch_options",
    "model_kwargs": "arch_options",
    "opt_kwargs": "optimizer_options",
    "head_lr": "head_lr_factor",
    "reprob": "random_erasing",
}


def fill_recipe(recipe: Recipe, keys: Mapping[str, Any], origin: str) -> None:
    """Check `keys` and initialise `recipe` with them. Errors begin with `origin`."""
    top = as_plain(keys)
    written = top.pop("phases", None)
    check_keys(top, TOP_KEYS, origin)
    if not is_list_of_tables(written):
        example = "phases=[{'epochs': 1, 'size': 224, 'batch': 64, 'lr': 0.1}]"
        raise RecipeError(f"{origin} has no phases. Give a list of dicts, such as {example}.")
    if isinstance(top.get("classes"), str):
        top["classes"] = _read_classes(top["classes"], origin)
    phases, carried = [], {}
    for number, own in enumerate(written, 1):
        place = f"{origin}, phase {number}"
        if start := own.pop("start_size", None):  # as a Phase has it
            own["size"] = [start, own.get("size")]
        check_keys(own, PHASE_KEYS, place)
        carried.update(own)
        filled = dict(carried)
        if isinstance(ramp := filled.get("size"), list) and len(ramp) == 2:
            filled["start_size"], filled["size"] = ramp
            carried["size"] = ramp[1]
        for key, leader in FOLLOWS.items():
            filled.setdefault(key, filled.get(leader))
        phases.append(Phase.__new__(Phase))
        _initialise(phases[-1], filled, place)
    _initialise(recipe, {**top, "phases": tuple(phases)}, origin)
    if contradiction := next(contradictions(recipe), None):
        raise RecipeError(f"{origin}: {contradiction}")


def as_plain(value: Any) -> Any:
    """Return a copy in TOML's types: paths become text, tuples become lists, and NumPy's values become Python's."""
    if isinstance(value, Phase):
        return as_plain(value.model_dump())
    if isinstance(value, Mapping):
        return {key: as_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_plain(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def check_keys(keys: Iterable[str], allowed: list[str], place: str, *, in_toml: bool = False) -> None:
    for key in keys:
        if key in allowed:
            continue
        if key in TOP_KEYS:
            where = "above the first [[phase]]" if in_toml else "out of the phases"
            raise RecipeError(f"{place}: {key!r} holds for the whole run. Move it {where}.")
        if key in PHASE_KEYS:
            where = "below a [[phase]] line" if in_toml else "into one of the phases"
            raise RecipeError(f"{place}: {key!r} belongs to a phase. Move it {where}.")
        word, known = str(key).lower(), [*TOP_KEYS, *PHASE_KEYS, "phase" if in_toml else "phases"]
        advice = did_you_mean(_KNOWN_AS.get(word, word), known) or f" The keys here are {', '.join(allowed)}."
        raise RecipeError(f"{place}: unknown key {key!r}.{advice}")


def _initialise(table: Phase | Recipe, keys: dict[str, Any], place: str) -> None:
    try:
        return BaseModel.__init__(table, **keys)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    if key in ("start_size", "size") and "start_size" in keys:
        key, keys = "size", {"size": [keys["start_size"], keys.get("size")]}
    expected = type(table).model_fields[key].description
    if key in TABLE_KEYS:
        expected = f"{expected}, that holds only numbers, text, true and false, and lists of them"
    if key not in keys:
        raise RecipeError(f"{place}: {key} is missing. Add it as {expected}.")
    raise RecipeError(f"{place}: {key} cannot be {keys[key]!r}. Make it {expected}.")


def _read_classes(path: str, origin: str) -> list[str]:
    """Return the first word of each line, or a name in double quotes."""
    remedy = 'Give a UTF-8 file with a class on each line, or a list such as ["cat", "dog"].'
    try:
        text = user_path(path).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise RecipeError(f"{origin}: cannot read the classes in {path}: {cause}. {remedy}") from None
    names = [quoted or word for quoted, word in _FIRST_WORD.findall(unicodedata.normalize("NFC", text))]
    if not names:
        raise RecipeError(f"{origin}: {path} lists no classes. {remedy}")
    return names
