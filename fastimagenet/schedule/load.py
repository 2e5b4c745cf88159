"""Recipes to and from TOML, with errors that name the file, the phase and the fix."""

import difflib
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import ValidationError

from fastimagenet.schedule.recipe import Phase, Recipe

MAX_RECIPE_BYTES = 1 << 20
PHASE_KEYS = list(Phase.model_fields)
TOP_KEYS = [key for key in Recipe.model_fields if key != "phases"]
# What these keys follow until a recipe sets them, in the order in which they are filled.
_FOLLOWS = {"source": "size", "val_size": "size", "val_source": "source"}
# Names that other tools use, which no spelling check would connect with ours.
_KNOWN_AS = {"learning_rate": "lr", "bs": "batch", "wd": "weight_decay", "model": "arch", "gpus": "ranks", "sz": "size"}

Table = TypeVar("Table", Phase, Recipe)


class RecipeError(ValueError):
    """A recipe that cannot be used. Its text gives the place, the cause and the remedy."""


def builtin_recipes() -> dict[str, Path]:
    """The recipes that ship with the package, by name."""
    in_wheel, in_checkout = Path(__file__).parent / "builtin", Path(__file__).parents[2] / "schedules"
    return {path.stem: path for path in sorted((in_wheel if in_wheel.is_dir() else in_checkout).glob("*.toml"))}


def load_recipe(schedule: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """The recipe with this built-in name or at this path, after `KEY=VALUE` overrides."""
    builtins = builtin_recipes()
    path = builtins.get(str(schedule), Path(schedule))
    if not path.is_file():
        raise RecipeError(
            f"{schedule} is neither a recipe file nor a built-in recipe.{_suggest(str(schedule), builtins)} "
            "`fastimagenet schedule list` shows the built-in ones."
        )
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise RecipeError(f"{path} is over 1 MiB, too large for a recipe. Give the path of a TOML recipe.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise RecipeError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    return parse_recipe(text, str(schedule), overrides)


def parse_recipe(text: str, origin: str = "recipe", overrides: Sequence[str] = ()) -> Recipe:
    try:
        top = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise RecipeError(
            f'{origin} is not valid TOML: {error}. Lines look like: arch = "resnet50", lr = [0.1, 0.2], '
            "rect_val = true, [[phase]]."
        ) from None
    written = top.pop("phase", None)
    _check_keys(top, TOP_KEYS, origin)
    if not (isinstance(written, list) and written and all(isinstance(phase, dict) for phase in written)):
        raise RecipeError(f"{origin} has no phases. Start each phase with the line [[phase]], in double brackets.")
    for override in overrides:
        _apply(override, top, written)
    if overrides:
        origin += " with --set"

    phases, carried = [], {}
    for number, keys in enumerate(written, 1):
        place = f"{origin}, phase {number}"
        _check_keys(keys, PHASE_KEYS, place)
        carried.update(keys)
        filled = dict(carried)
        for key, leader in _FOLLOWS.items():
            filled.setdefault(key, filled.get(leader))
        phases.append(_validate(Phase, filled, place))
    return _validate(Recipe, {**top, "phases": tuple(phases)}, origin)


def dump_recipe(recipe: Recipe) -> str:
    """TOML that reads back as an equal recipe. Validation keys that only follow training's are left to do so."""
    blocks, following = [tomli_w.dumps(recipe.model_dump(exclude={"phases"}))], {"val_size", "val_source"}
    for phase in recipe.phases:
        following = {key for key in following if getattr(phase, key) == getattr(phase, _FOLLOWS[key])}
        first, last = phase.lr
        rate = f"{first!r}" if first == last else f"[{first!r}, {last!r}]"
        blocks.append(f"[[phase]]\n{tomli_w.dumps(phase.model_dump(exclude={'lr', *following}))}lr = {rate}\n")
    return "\n".join(blocks)


def override_warnings(schedule: str | Path, overrides: Sequence[str]) -> list[str]:
    """What `overrides` do to a recipe that their author may not have meant."""
    try:
        before, after = load_recipe(schedule), load_recipe(schedule, overrides)
    except RecipeError:
        return []  # the file is only whole with them
    pairs = list(enumerate(zip(before.phases, after.phases, strict=True), 1))
    unmatched = [
        n for n, (old, new) in pairs if old.lr == new.lr and before.ranks * old.batch != after.ranks * new.batch
    ]
    warnings = []
    if unmatched:
        warnings.append(
            f"--set changes the global batch (ranks x batch) of phase {', '.join(map(str, unmatched))} and not the "
            "rate, which costs accuracy. Change ranks and batch in inverse proportion, or scale lr as well."
        )
    if len(pairs) > 1 and any(override.partition("=")[0].strip() == "epochs" for override in overrides):
        warnings.append(f"--set epochs applies to each phase, which makes {after.epochs} epochs in all.")
    return warnings


def _apply(override: str, top: dict[str, Any], phases: list[dict[str, Any]]) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    place = f"--set {override}"
    if not equals:
        raise RecipeError(f"{place}: write KEY=VALUE, such as precision=bf16, min_scale=0.2 or phase.2.lr=0.5.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # the shell has eaten the quotes
    if key.startswith("phase."):
        number, _, key = key.removeprefix("phase.").partition(".")
        if not number.isdecimal() or not 1 <= int(number) <= len(phases):
            raise RecipeError(f"{place}: write phase.N.KEY=VALUE, with N from 1 to {len(phases)}.")
        _check_keys([key], PHASE_KEYS, place)
        tables = [phases[int(number) - 1]]
    else:
        _check_keys([key], TOP_KEYS + PHASE_KEYS, place)
        tables = phases if key in PHASE_KEYS else [top]
    for table in tables:
        table[key] = value


def _check_keys(keys: Iterable[str], allowed: list[str], place: str) -> None:
    for key in keys:
        if key in allowed:
            continue
        if key in TOP_KEYS:
            raise RecipeError(f"{place}: {key!r} holds for the whole run. Move it above the first [[phase]].")
        if key in PHASE_KEYS:
            raise RecipeError(f"{place}: {key!r} belongs to a phase. Move it below a [[phase]] line.")
        advice = _suggest(key, [*TOP_KEYS, *PHASE_KEYS, "phase"]) or f" The keys here are {', '.join(allowed)}."
        raise RecipeError(f"{place}: unknown key {key!r}.{advice}")


def _validate(table: type[Table], keys: dict[str, Any], place: str) -> Table:
    try:
        return table.model_validate(keys)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    expected = table.model_fields[key].description
    if key not in keys:
        raise RecipeError(f"{place}: {key} is missing. Add it as {expected}.")
    raise RecipeError(f"{place}: {key} cannot be {keys[key]!r}. Make it {expected}.")


def _suggest(word: str, known: Iterable[str]) -> str:
    word = word.lower()
    matches = difflib.get_close_matches(_KNOWN_AS.get(word, word), list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
