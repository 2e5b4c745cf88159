"""A recipe as people write it: TOML, keyword arguments and overrides. Errors name the place and the remedy."""

import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, ValidationError

from fastimagenet.errors import did_you_mean
from fastimagenet.recipe.checks import contradictions
from fastimagenet.recipe.keys import (
    BUILT_IN_OPTIMIZERS,
    FOLLOWS,
    PHASE_KEYS,
    TABLE_KEYS,
    TOP_KEYS,
    Phase,
    RecipeError,
    RecipeKeys,
)
from fastimagenet.utils.class_lists import first_words
from fastimagenet.utils.files import user_path

Overrides = Sequence[str] | Mapping[str, Any]  # KEY=VALUE as typed, or values by key

# Written out even at their defaults, as a start for editing.
_ALWAYS_DUMPED = {
    *("arch", "ranks", "precision", "loss_scale", "init_bn0", "no_bn_wd", "optimizer", "momentum", "weight_decay")
}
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
    "aa": "auto_augment",
    "batch_size": "batch",
    "image_size": "size",
    "img_size": "size",
    "warmup": "warmup_epochs",
    "smoothing": "label_smoothing",
    "drop_path_rate": "drop_path",
    "stochastic_depth": "drop_path",
    "stochastic_depth_prob": "drop_path",
    "drop_rate": "arch_options",
    "dropout": "arch_options",
    "model_kwargs": "arch_options",
    "opt_kwargs": "optimizer_options",
    "head_lr": "head_lr_factor",
    "reprob": "random_erasing",
    "random_erase": "random_erasing",
    "remode": "erasing_mode",
    "recount": "erasing_count",
    "ratio": "crop_ratio",
    "aug_repeats": "repeats",
    "ra_reps": "repeats",
    "repeated_aug": "repeats",
    "mixup_switch_prob": "mix_switch",
    "bce_target_thresh": "bce_threshold",
    "bce_sum": "bce_reduction",
    "bce_loss": "loss",
    "warmup_lr": "warmup_start",
    "lr_warmup_decay": "warmup_start",
    "warmup_prefix": "warmup_mode",
    "lr_warmup_method": "warmup_mode",
    "sched_on_updates": "lr_at",
    "model_ema": "ema",
    "model_ema_decay": "ema",
    "model_ema_steps": "ema_every",
    "opt_eps": "eps",
    "epsilon": "eps",
}


def read_toml(text: str, origin: str, overrides: Overrides, folder: Path) -> dict[str, Any]:
    """Return the keys in `text` after `overrides`. A file of classes that it names is relative to `folder`."""
    try:
        top = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise RecipeError(
            f'{origin} is not valid TOML: {error}. Lines look like: arch = "resnet50", lr = [0.1, 0.2], '
            "rect_val = true, [[phase]]."
        ) from None
    written = top.pop("phase", None)
    _check_keys(top, TOP_KEYS, origin, in_toml=True)
    if not _is_list_of_tables(written):
        raise RecipeError(f"{origin} has no phases. Start each phase with the line [[phase]], in double brackets.")
    for number, keys in enumerate(written, 1):
        _check_keys(keys, PHASE_KEYS, f"{origin}, phase {number}", in_toml=True)
    if isinstance(top.get("classes"), str):
        top["classes"] = folder / user_path(top["classes"])
    top["phases"] = written
    for place, key, value in changes_in(overrides):
        _apply(place, key, value, top)
    return top


def fill_recipe(recipe: RecipeKeys, keys: Mapping[str, Any], origin: str) -> None:
    """Check `keys` and initialise `recipe` with them. Errors begin with `origin`."""
    top = as_plain(keys)
    written = top.pop("phases", None)
    _check_keys(top, TOP_KEYS, origin)
    if not _is_list_of_tables(written):
        example = "phases=[{'epochs': 1, 'size': 224, 'batch': 64, 'lr': 0.1}]"
        raise RecipeError(f"{origin} has no phases. Give a list of dicts, such as {example}.")
    if isinstance(top.get("classes"), str):
        top["classes"] = _read_classes(top["classes"], origin)
    phases = []
    carried = {}
    for number, own in enumerate(written, 1):
        place = f"{origin}, phase {number}"
        if start := own.pop("start_size", None):  # as a Phase has it
            own["size"] = [start, own.get("size")]
        _check_keys(own, PHASE_KEYS, place)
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


def _is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def _check_keys(keys: Iterable[str], allowed: list[str], place: str, *, in_toml: bool = False) -> None:
    for key in keys:
        if key in allowed:
            continue
        if key in TOP_KEYS:
            where = "above the first [[phase]]" if in_toml else "out of the phases"
            raise RecipeError(f"{place}: {key!r} holds for the whole run. Move it {where}.")
        if key in PHASE_KEYS:
            where = "below a [[phase]] line" if in_toml else "into one of the phases"
            raise RecipeError(f"{place}: {key!r} belongs to a phase. Move it {where}.")
        word = str(key).lower()
        known = [*TOP_KEYS, *PHASE_KEYS, "phase" if in_toml else "phases"]
        advice = (
            did_you_mean(_KNOWN_AS.get(word, word.partition(".")[0]), known)
            or f" The keys here are {', '.join(allowed)}."
        )
        raise RecipeError(f"{place}: unknown key {key!r}.{advice}")


def dump_recipe(recipe: RecipeKeys) -> str:
    """Return TOML that reads back as an equal recipe. Validation keys that equal training's are left out."""
    always = _ALWAYS_DUMPED if recipe.optimizer in BUILT_IN_OPTIMIZERS else _ALWAYS_DUMPED - {"momentum"}
    top = recipe.model_dump(include={*always, *recipe.model_dump(exclude_defaults=True)} - {"phases"})
    blocks = [_dump_table(top)]
    following = {"val_size", "val_source"}
    size_step = Phase.model_fields["size_step"].default
    for phase in recipe.phases:
        following = {key for key in following if getattr(phase, key) == getattr(phase, FOLLOWS[key])}
        keys = phase.model_dump(exclude={"lr", "start_size", *following})
        keys["lr"] = phase.lr[0] if phase.lr[0] == phase.lr[1] else phase.lr
        if phase.start_size:
            keys["size"] = (phase.start_size, phase.size)
        if phase.size_step == size_step:
            del keys["size_step"]
        size_step = phase.size_step
        blocks.append(f"[[phase]]\n{_dump_table(keys)}")
    return "\n".join(blocks)


def changes_in(overrides: Overrides) -> Iterator[tuple[str, str, Any]]:
    """Yield how to name each override in a message, its key and its value."""
    if isinstance(overrides, Mapping):
        yield from ((f"overrides[{key!r}]", str(key), as_plain(value)) for key, value in overrides.items())
        return
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        place = f"--set {override}"
        if not equals:
            raise RecipeError(f"{place}: write KEY=VALUE, such as precision=bf16, min_scale=0.2 or phase.2.lr=0.5.")
        try:
            yield place, key, tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            if re.fullmatch(r"\.[0-9]+", text):  # a number to most people, though not to TOML
                yield place, key, float(text)
                continue
            # The shell has eaten the quotes.
            is_list = key in ("classes", "freeze", "callbacks") and text[:1] + text[-1:] == "[]"
            yield place, key, [each.strip() for each in text[1:-1].split(",")] if is_list else text


def _apply(place: str, key: str, value: Any, top: dict[str, Any]) -> None:
    first, _, rest = key.partition(".")
    phases = top["phases"]
    if key == "phases":
        if not _is_list_of_tables(value):
            raise RecipeError(f"{place}: phases cannot be {value!r}. Make it a list with a dict for each phase.")
        tables = [top]
    elif first in TABLE_KEYS and rest:
        tables = [top]
        key = first
        value = (top[first] if isinstance(top.get(first), dict) else {}) | {rest: value}
    elif first in ("phase", "phases"):
        number, _, key = rest.partition(".")
        if first != "phase" or not key or number.lstrip("0") not in map(str, range(1, len(phases) + 1)):
            raise RecipeError(f"{place}: write phase.N.KEY, with N from 1 to {len(phases)}.")
        _check_keys([key], PHASE_KEYS, place)
        tables = [phases[int(number) - 1]]
    else:
        _check_keys([key], TOP_KEYS + PHASE_KEYS, place)
        tables = phases if key in PHASE_KEYS else [top]
        if value == "" and key in TOP_KEYS and RecipeKeys.model_fields[key].default is None:
            value = None  # for which TOML has no word
    for table in tables:
        table[key] = value


def _initialise(table: Phase | RecipeKeys, keys: dict[str, Any], place: str) -> None:
    try:
        return BaseModel.__init__(table, **keys)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    if key in ("start_size", "size") and "start_size" in keys:
        key = "size"
        keys = {"size": [keys["start_size"], keys.get("size")]}
    expected = type(table).model_fields[key].description
    if key in TABLE_KEYS:
        expected = f"{expected}, that holds only numbers, text, true and false, and lists of them"
    if key not in keys:
        raise RecipeError(f"{place}: {key} is missing. Add it as {expected}.")
    raise RecipeError(f"{place}: {key} cannot be {keys[key]!r}. Make it {expected}.")


def _read_classes(path: str, origin: str) -> list[str]:
    remedy = 'Give a UTF-8 file with a class on each line, or a list such as ["cat", "dog"].'
    try:
        text = user_path(path).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise RecipeError(f"{origin}: cannot read the classes in {path}: {cause}. {remedy}") from None
    names = [name for name, _ in first_words(text)]
    if not names:
        raise RecipeError(f"{origin}: {path} lists no classes. {remedy}")
    return names


def _dump_table(keys: dict[str, Any]) -> str:
    def dumped(key: str, value: Any) -> str:
        if isinstance(value, tuple) and not any(isinstance(each, str) for each in value):
            return f"{key} = {list(value)}\n"  # tomli-w would give each number a line of its own
        return "\n" * (key in TABLE_KEYS) + tomli_w.dumps({key: value})

    # Any key below a table's header would belong to that table.
    return "".join(dumped(key, keys[key]) for key in sorted(keys, key=lambda key: key in TABLE_KEYS))
