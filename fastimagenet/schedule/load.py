"""Recipes to and from TOML, with errors that name the file, the phase and the fix."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import ValidationError

from fastimagenet.schedule.checks import contradictions
from fastimagenet.schedule.recipe import Phase, Recipe, RecipeError

MAX_RECIPE_BYTES = 1 << 20
PHASE_KEYS = [key for key in Phase.model_fields if key != "start_size"]  # that is written as size = [first, last]
TOP_KEYS = [key for key in Recipe.model_fields if key != "phases"]
# What these keys follow until a recipe sets them, in the order in which they are filled.
_FOLLOWS = {"source": "size", "val_size": "size", "val_source": "source"}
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
}
# Written out even at their defaults, as a start for editing.
_ALWAYS_DUMPED = {
    *("arch", "ranks", "precision", "loss_scale", "init_bn0", "no_bn_wd", "optimizer", "momentum", "weight_decay")
}

Overrides = Sequence[str] | Mapping[str, Any]  # KEY=VALUE as typed, or values by key
Table = TypeVar("Table", Phase, Recipe)


def builtin_recipes() -> dict[str, Path]:
    """The recipes that ship with the package, by name."""
    in_wheel, in_checkout = Path(__file__).parent / "builtin", Path(__file__).parents[2] / "schedules"
    return {path.stem: path for path in sorted((in_wheel if in_wheel.is_dir() else in_checkout).glob("*.toml"))}


def load_recipe(schedule: str | Path | Recipe, overrides: Overrides = (), epochs: int | None = None) -> Recipe:
    """Return a built-in recipe, a file's or the one given, after `overrides`, stretched to `epochs`."""
    if isinstance(schedule, Recipe):
        recipe = parse_recipe(dump_recipe(schedule), overrides=overrides) if overrides else schedule
        return recipe if epochs is None else recipe.stretched(epochs)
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
    recipe = parse_recipe(text, str(schedule), overrides)
    return recipe if epochs is None else recipe.stretched(epochs)


def parse_recipe(text: str, origin: str = "recipe", overrides: Overrides = ()) -> Recipe:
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
    for place, key, value in _changes(overrides):
        _apply(place, key, value, top, written)
    if overrides:
        origin += " with --set"

    phases, carried = [], {}
    for number, keys in enumerate(written, 1):
        place = f"{origin}, phase {number}"
        _check_keys(keys, PHASE_KEYS, place)
        carried.update(keys)
        filled = dict(carried)
        if isinstance(ramp := filled.get("size"), list) and len(ramp) == 2:
            filled["start_size"], filled["size"] = ramp
            carried["size"] = ramp[1]
        for key, leader in _FOLLOWS.items():
            filled.setdefault(key, filled.get(leader))
        phases.append(_validate(Phase, filled, place))
    recipe = _validate(Recipe, {**top, "phases": tuple(phases)}, origin)
    if contradiction := next(contradictions(recipe), None):
        raise RecipeError(f"{origin}: {contradiction}")
    return recipe


def dump_recipe(recipe: Recipe) -> str:
    """TOML that reads back as an equal recipe. Validation keys that only follow training's are left to do so."""
    top = recipe.model_dump(include={*_ALWAYS_DUMPED, *recipe.model_dump(exclude_defaults=True)} - {"phases"})
    blocks, following, size_step = (
        [_dump_table(top)],
        {"val_size", "val_source"},
        Phase.model_fields["size_step"].default,
    )
    for phase in recipe.phases:
        following = {key for key in following if getattr(phase, key) == getattr(phase, _FOLLOWS[key])}
        keys = phase.model_dump(exclude={"lr", "start_size", *following})
        keys["lr"] = phase.lr[0] if phase.lr[0] == phase.lr[1] else phase.lr
        if phase.start_size:
            keys["size"] = (phase.start_size, phase.size)
        if phase.size_step == size_step:
            del keys["size_step"]
        size_step = phase.size_step
        blocks.append(f"[[phase]]\n{_dump_table(keys)}")
    return "\n".join(blocks)


def override_warnings(schedule: str | Path | Recipe, overrides: Overrides) -> list[str]:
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
    keys = {key for _, key, _ in _changes(overrides)}
    if "lr" in keys and after.lr_shape == "constant" and len({phase.lr for phase in before.phases}) > 1:
        warnings.append(
            "--set lr applies to each phase, in place of the recipe's warm-up and decay. To keep a decay, add "
            "--set lr_shape=linear, or set each phase.N.lr."
        )
    if len(pairs) > 1 and "epochs" in keys:
        warnings.append(f"--set epochs applies to each phase: {after.epochs} epochs in all. --epochs N sets the sum.")
    return warnings


def _dump_table(keys: dict[str, Any]) -> str:
    # tomli-w would give each number of a list a line of its own.
    return "".join(
        f"{key} = {list(value)}\n" if isinstance(value, tuple) else tomli_w.dumps({key: value})
        for key, value in keys.items()
    )


def _changes(overrides: Overrides) -> Iterator[tuple[str, str, Any]]:
    """Yield how to name each override in a message, its key and its value."""
    if isinstance(overrides, Mapping):
        yield from ((f"overrides[{key!r}]", key, value) for key, value in overrides.items())
        return
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        place = f"--set {override}"
        if not equals:
            raise RecipeError(f"{place}: write KEY=VALUE, such as precision=bf16, min_scale=0.2 or phase.2.lr=0.5.")
        try:
            yield place, key, tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            yield place, key, text  # the shell has eaten the quotes


def _apply(place: str, key: str, value: Any, top: dict[str, Any], phases: list[dict[str, Any]]) -> None:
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
    if key in ("start_size", "size") and "start_size" in keys:
        key, keys = "size", {"size": [keys["start_size"], keys["size"]]}
    expected = table.model_fields[key].description
    if key not in keys:
        raise RecipeError(f"{place}: {key} is missing. Add it as {expected}.")
    raise RecipeError(f"{place}: {key} cannot be {keys[key]!r}. Make it {expected}.")


def _suggest(word: str, known: Iterable[str]) -> str:
    word = word.lower()
    matches = difflib.get_close_matches(_KNOWN_AS.get(word, word), list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
