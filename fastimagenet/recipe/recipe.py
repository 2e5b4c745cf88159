"""`Recipe`: loading a built-in one or a file, and changing it."""

import itertools
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, SupportsIndex

from pydantic import BaseModel

from fastimagenet.errors import did_you_mean
from fastimagenet.recipe.checks import MOST_IDLE_SHARE, likely_mistakes, scale_fault
from fastimagenet.recipe.keys import MAX_EPOCHS, RecipeError, RecipeKeys
from fastimagenet.recipe.written import Overrides, changes_in, dump_recipe, fill_recipe, read_toml
from fastimagenet.utils.files import user_path

MAX_RECIPE_BYTES = 1 << 20
# A shorter warm-up has no room for a stair between its first rate and the full one.
_LEAST_WARMUP_BY_EPOCH = 2


class Recipe(RecipeKeys):
    """Every choice that changes the trained model. It takes the keys of a recipe file, and cannot be changed.

    ```python
    Recipe(arch="resnet18", ranks=1, phases=[{"epochs": 1, "size": 64, "batch": 32, "lr": 0.1}])
    Recipe.load("fast-resnet50").replace(ema=0.999)
    ```

    A bad key or value raises a `UserError`.
    """

    def __init__(self, /, **keys: Any) -> None:
        fill_recipe(self, keys, "Recipe")
        self.check_scale("Recipe")

    @staticmethod
    def load(name_or_path: str | Path) -> "Recipe":
        """Return the built-in recipe of this name, or the one in this TOML file."""
        return load_recipe(name_or_path)

    def replace(self, /, **keys: Any) -> "Recipe":
        """Return a copy with other values. A phase's key changes in every phase, and `epochs` stretches the run."""
        epochs = keys.pop("epochs", None)
        return load_recipe(self, keys, epochs)

    def check_scale(self, origin: str) -> None:
        """This is apart from the other checks, since the recipe of a stored run has to open whatever its mean."""
        if self.mean and self.std and (fault := scale_fault(self.mean, self.std)):
            raise RecipeError(f"{origin}: {fault}")

    def rescaled(self, ranks: int) -> Self:
        """The same batch per rank on another number of ranks, with the rates scaled to the new global batch."""
        factor = ranks / self.ranks
        phases = (phase.model_copy(update={"lr": tuple(rate * factor for rate in phase.lr)}) for phase in self.phases)
        changes: dict[str, Any] = {"ranks": ranks, "phases": tuple(phases), "ema": self.ema**factor}
        if self.decoupled_decay:  # it follows no rate, and has to do in fewer steps what it did in many
            changes["weight_decay"] = 1 - (1 - self.weight_decay) ** factor
        return self.model_copy(update=changes)

    def stretched(self, epochs: SupportsIndex) -> Self:
        """The same recipe over `epochs`. All that is given in epochs keeps its share, and no phase vanishes."""
        if not isinstance(epochs, SupportsIndex):
            raise RecipeError(f"epochs cannot be {epochs!r}. Make it a whole number.")
        epochs = operator.index(epochs)
        count = len(self.phases)
        if not count <= epochs <= MAX_EPOCHS:
            too_few = f"each of the recipe's {count} phases needs an epoch" if count > 1 else "a run needs an epoch"
            cause = too_few if epochs < count else f"the limit is {MAX_EPOCHS}"
            raise RecipeError(f"Cannot run {epochs} epochs: {cause}. Give {count} to {MAX_EPOCHS}.")
        factor = epochs / self.epochs
        phases = []
        begin = 0
        ends = itertools.accumulate(phase.epochs for phase in self.phases)
        for number, (phase, written_end) in enumerate(zip(self.phases, ends, strict=True), 1):
            end = min(max(int(written_end * factor + 0.5), begin + 1), epochs - (count - number))
            phases.append(phase.model_copy(update={"epochs": end - begin}))
            begin = end
        changes: dict[str, Any] = {
            "phases": tuple(phases),
            "warmup_epochs": round(self.warmup_epochs * factor, 9),
            "decay_epochs": round(self.decay_epochs * factor, 9),
            "cooldown_epochs": round(self.cooldown_epochs * factor, 9),
            "lr_steps": tuple(round(epoch * factor, 9) for epoch in self.lr_steps),
        }
        if self.mix_off_epoch:
            changes["mix_off_epoch"] = max(int(self.mix_off_epoch * factor + 0.5), 1)
        if self.ema_warmup not in ("ramp", "power"):  # or a short run's average would hardly leave its start
            changes["ema"] = self.ema ** (1 / factor)
        loses_warmup = self.warmup_length * factor < _LEAST_WARMUP_BY_EPOCH
        if factor < 1 and self.idle_epochs and (loses_warmup or self.idle_epochs > MOST_IDLE_SHARE * epochs):
            changes["lr_at"] = "step-end"
        return self.model_copy(update=changes)

    def warnings(self) -> list[str]:
        return list(likely_mistakes(self))

    def differences(self, other: "Recipe") -> list[str]:
        """What changes from this recipe to `other`, in words."""
        tables: list[tuple[str, BaseModel, BaseModel]] = [("", self, other)]
        if len(self.phases) == len(other.phases):
            counts = []
            tables += [(f"phase {n} ", *pair) for n, pair in enumerate(zip(self.phases, other.phases, strict=True), 1)]
        else:
            counts = [f"{len(self.phases)} phases, now {len(other.phases)}"]
        return counts + [
            f"{place}{key} was {_in_words(value)}, now {_in_words(getattr(new, key))}"
            for place, old, new in tables
            for key, value in old
            if key != "phases" and value != getattr(new, key)
        ]


def _in_words(value: object) -> object:
    return "none" if value == "" else value


def load_recipe(schedule: str | Path | Recipe, overrides: Overrides = (), epochs: int | None = None) -> Recipe:
    """Return a built-in recipe, a file's or the one given, after `overrides`, stretched to `epochs`."""
    if isinstance(schedule, Recipe):
        recipe = parse_recipe(dump_recipe(schedule), overrides=overrides) if overrides else schedule
        recipe.check_scale("recipe")
        return _stretched_as_asked(recipe, overrides, epochs)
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
    return _stretched_as_asked(recipe, overrides, epochs)


def _stretched_as_asked(recipe: Recipe, overrides: Overrides, epochs: int | None) -> Recipe:
    """An lr_at that is given beside `epochs` is meant for that length."""
    if epochs is None:
        return recipe
    is_given = any(key == "lr_at" for _, key, _ in changes_in(overrides))
    return recipe.stretched(epochs).model_copy(update={"lr_at": recipe.lr_at} if is_given else {})


def parse_recipe(text: str, origin: str = "recipe", overrides: Overrides = (), folder: Path = Path()) -> Recipe:
    """Return the recipe in the TOML `text`. A file of classes that it names is relative to `folder`."""
    keys = read_toml(text, origin, overrides, folder)
    if overrides:
        origin += " with overrides" if isinstance(overrides, Mapping) else " with --set"
    recipe = Recipe.__new__(Recipe)
    fill_recipe(recipe, keys, origin)
    return recipe


def override_warnings(schedule: str | Path | Recipe, overrides: Overrides) -> list[str]:
    """Return a warning for each effect of `overrides` that was probably not meant."""
    try:
        before = load_recipe(schedule)
        after = load_recipe(schedule, overrides)
    except RecipeError:
        return []  # the file is only whole with them
    keys = {key for _, key, _ in changes_in(overrides)}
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
    lacks_decay = after.lr_shape == "constant" and not after.decay_epochs and after.optimizer != "schedule-free-adamw"
    if "lr" in keys and lacks_decay and len({phase.lr for phase in before.phases}) > 1:
        warnings.append(
            f"{setting} lr applies to each phase, in place of the recipe's warm-up and decay. To keep a decay, add "
            f"{'--set ' * typed}lr_shape=linear, or set each phase.N.lr."
        )
    if len(pairs) > 1 and "epochs" in keys:
        total = "--epochs N" if typed else "The argument epochs=N"
        warnings.append(f"{setting} epochs applies to each phase: {after.epochs} epochs in all. {total} sets the sum.")
    return warnings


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
