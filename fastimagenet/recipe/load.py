"""Recipes to and from TOML, and the overrides that change them."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fastimagenet.errors import did_you_mean
from fastimagenet.recipe.checks import BUILT_IN_OPTIMIZERS
from fastimagenet.recipe.recipe import (
    FOLLOWS,
    PHASE_KEYS,
    TABLE_KEYS,
    TOP_KEYS,
    Phase,
    Recipe,
    RecipeError,
    as_plain,
    check_keys,
    fill_recipe,
    is_list_of_tables,
)
from fastimagenet.utils.files import user_path

MAX_RECIPE_BYTES = 1 << 20
# Written out even at their defaults, as a start for editing.
_ALWAYS_DUMPED = {
    *("arch", "ranks", "precision", "loss_scale", "init_bn0", "no_bn_wd", "optimizer", "momentum", "weight_decay")
}

Overrides = Sequence[str] | Mapping[str, Any]  # KEY=VALUE as typed, or values by key


def builtin_recipes() -> dict[str, Path]:
    """The recipes that ship with the package, by name."""
    return {path.stem: path for path in sorted(_builtin_folder().glob("*.toml"))}


def earlier_versions(schedule: str | Path | Recipe) -> list[Path]:
    """Return what a built-in recipe was in earlier releases, whose runs still have to resume."""
    is_built_in = isinstance(schedule, str | Path) and str(schedule) in builtin_recipes()
    return sorted((_builtin_folder() / "earlier" / str(schedule)).glob("*.toml")) if is_built_in else []


def _builtin_folder() -> Path:
    in_wheel = Path(__file__).parent / "builtin"
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "schedules"


def load_recipe(schedule: str | Path | Recipe, overrides: Overrides = (), epochs: int | None = None) -> Recipe:
    """Return a built-in recipe, a file's or the one given, after `overrides`, stretched to `epochs`."""
    if isinstance(schedule, Recipe):
        recipe = parse_recipe(dump_recipe(schedule), overrides=overrides) if overrides else schedule
        recipe.check_scale("recipe")
        return recipe if epochs is None else recipe.stretched(epochs)
    if isinstance(schedule, Mapping):
        raise RecipeError("A recipe cannot be a dict. Give its keys to fastimagenet.Recipe, as Recipe(**keys).")
    builtins = builtin_recipes()
    path = builtins.get(str(schedule), user_path(schedule))
    if not path.is_file():
        advice = did_you_mean(path.name.lower().removesuffix(".toml"), builtins)
        raise RecipeError(
            f"{schedule} is neither a recipe file nor a built-in recipe.{advice} "
            "`fastimagenet schedule list` shows the built-in ones."
        )
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise RecipeError(f"{path} is over 1 MiB, too large for a recipe. Give the path of a TOML recipe.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise RecipeError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    recipe = parse_recipe(text, str(schedule), overrides, path.parent)
    recipe.check_scale(str(schedule))
    return recipe if epochs is None else recipe.stretched(epochs)


def parse_recipe(text: str, origin: str = "recipe", overrides: Overrides = (), folder: Path = Path()) -> Recipe:
    """Return the recipe in the TOML `text`. A file of classes that it names is relative to `folder`."""
    try:
        top = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise RecipeError(
            f'{origin} is not valid TOML: {error}. Lines look like: arch = "resnet50", lr = [0.1, 0.2], '
            "rect_val = true, [[phase]]."
        ) from None
    written = top.pop("phase", None)
    check_keys(top, TOP_KEYS, origin, in_toml=True)
    if not is_list_of_tables(written):
        raise RecipeError(f"{origin} has no phases. Start each phase with the line [[phase]], in double brackets.")
    for number, keys in enumerate(written, 1):
        check_keys(keys, PHASE_KEYS, f"{origin}, phase {number}", in_toml=True)
    if isinstance(top.get("classes"), str):
        top["classes"] = folder / user_path(top["classes"])
    top["phases"] = written
    for place, key, value in _changes(overrides):
        _apply(place, key, value, top)
    if overrides:
        origin += " with overrides" if isinstance(overrides, Mapping) else " with --set"
    fill_recipe(recipe := Recipe.__new__(Recipe), top, origin)
    return recipe


def dump_recipe(recipe: Recipe) -> str:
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


def override_warnings(schedule: str | Path | Recipe, overrides: Overrides) -> list[str]:
    """Return a warning for each effect of `overrides` that was probably not meant."""
    try:
        before = load_recipe(schedule)
        after = load_recipe(schedule, overrides)
    except RecipeError:
        return []  # the file is only whole with them
    keys = {key for _, key, _ in _changes(overrides)}
    typed = not isinstance(overrides, Mapping)
    if "phases" in keys:
        return []
    setting = "--set" if typed else "Setting"
    pairs = list(enumerate(zip(before.phases, after.phases, strict=True), 1))
    unmatched = [
        n for n, (old, new) in pairs if old.lr == new.lr and before.ranks * old.batch != after.ranks * new.batch
    ]
    warnings = []
    if unmatched:
        warnings.append(
            f"{'--set' if typed else 'An override'} changes the global batch (ranks x batch) of phase "
            f"{', '.join(map(str, unmatched))} and not the rate, which costs accuracy. Change ranks and batch in "
            "inverse proportion, or scale lr as well."
        )
    if "lr" in keys and after.lr_shape == "constant" and len({phase.lr for phase in before.phases}) > 1:
        warnings.append(
            f"{setting} lr applies to each phase, in place of the recipe's warm-up and decay. To keep a decay, add "
            f"{'--set ' * typed}lr_shape=linear, or set each phase.N.lr."
        )
    if len(pairs) > 1 and "epochs" in keys:
        total = "--epochs N" if typed else "The argument epochs=N"
        warnings.append(f"{setting} epochs applies to each phase: {after.epochs} epochs in all. {total} sets the sum.")
    return warnings


def _dump_table(keys: dict[str, Any]) -> str:
    def dumped(key: str, value: Any) -> str:
        if isinstance(value, tuple) and not any(isinstance(each, str) for each in value):
            return f"{key} = {list(value)}\n"  # tomli-w would give each number a line of its own
        return "\n" * (key in TABLE_KEYS) + tomli_w.dumps({key: value})

    # Any key below a table's header would belong to that table.
    return "".join(dumped(key, keys[key]) for key in sorted(keys, key=lambda key: key in TABLE_KEYS))


def _changes(overrides: Overrides) -> Iterator[tuple[str, str, Any]]:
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
        if not is_list_of_tables(value):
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
        check_keys([key], PHASE_KEYS, place)
        tables = [phases[int(number) - 1]]
    else:
        check_keys([key], TOP_KEYS + PHASE_KEYS, place)
        tables = phases if key in PHASE_KEYS else [top]
    for table in tables:
        table[key] = value
