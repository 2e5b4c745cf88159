"""The recipes that a sweep's --schedule and --vary options stand for."""

import itertools
import logging
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastimagenet import user_code
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset
from fastimagenet.errors import UserError
from fastimagenet.recipe import Recipe, dump_recipe, load_recipe, override_warnings
from fastimagenet.recipe.keys import BUILT_IN_OPTIMIZERS
from fastimagenet.runs.locate import sizes_to_read
from fastimagenet.runs.origin import is_there, weights_named_in
from fastimagenet.storage import location_of

log = logging.getLogger(__name__)

MAX_RUNS = 1000
# A quoted text is one piece, so that its commas and brackets do not count.
_PIECE = re.compile(r""" "(?:[^"\\]|\\.)*" | (?<!\w)'[^']*' | . """, re.VERBOSE | re.DOTALL)


@dataclass(frozen=True, eq=False)
class GridPoint:
    """One combination of a schedule and varied values."""

    recipe: Recipe
    words: list[str]  # the options of `train` that give this recipe
    label: list[str]  # the schedule's name, and KEY=VALUE for each varied key


@dataclass(frozen=True)
class Grid:
    schedules: Sequence[str]
    vary: Sequence[str] = ()  # each KEY=A,B
    overrides: Sequence[str] = ()  # each KEY=VALUE
    epochs: int | None = None
    seeds: range = range(1)
    from_parents_seed: bool = False  # in a sweep that continues a run, `seeds` count from that run's

    def points(self) -> list[GridPoint]:
        """Return each distinct recipe once, or raise for the first that is wrong."""
        varied = self._varied()
        runs = len(self.schedules) * math.prod(map(len, varied.values())) * (self.seeds.stop - self.seeds.start)
        if runs > MAX_RUNS:
            raise UserError(f"This grid has {runs:,} runs, and the limit is {MAX_RUNS:,}. Give fewer values or seeds.")
        points: dict[str, GridPoint] = {}
        warnings: list[str] = []
        for schedule, *values in itertools.product(self.schedules, *varied.values()):
            point = self._point(schedule, dict(zip(varied, values, strict=True)), warnings)
            if (first := points.setdefault(dump_recipe(point.recipe), point)) is not point:
                warnings.append(f"{' '.join(point.label)} is the recipe of {' '.join(first.label)}, and runs once.")
        for warning in dict.fromkeys(warnings):
            log.warning("%s", warning)
        return list(points.values())

    def _varied(self) -> dict[str, list[str]]:
        fixed = {each.partition("=")[0].strip() for each in self.overrides} | ({"epochs"} if self.epochs else set())
        varied: dict[str, list[str]] = {}
        for option in self.vary:
            key, _, text = (part.strip() for part in option.partition("="))
            values = split_values(text)
            if key in ("seed", "seeds"):
                raise UserError(f"--vary {option}: the seed is not a recipe key. Use --seeds N and --first-seed.")
            if not key or not all(values):
                raise UserError(f'--vary {option}: a key or a value is empty. Write KEY=A,B, with "" for empty text.')
            if key in varied or key in fixed:
                raise UserError(f"--vary {option}: {key} is given twice. Give all of its values in one --vary.")
            part = re.compile(rf"phase\.\d+\.{re.escape(key)}|{re.escape(key)}\..+")
            if key != "epochs" and (undone := next(filter(part.fullmatch, fixed), None)):
                raise UserError(f"--vary {key} would undo --set {undone}. Give that as a --vary with one value.")
            varied[key] = values
        return varied

    def _point(self, schedule: str, values: dict[str, str], warnings: list[str]) -> GridPoint:
        label = [Path(schedule).name.removesuffix(".toml"), *map("=".join, values.items())]
        varied = [f"{key}={value}" for key, value in values.items() if key != "epochs"]
        # The wider key goes first, or lr would undo a varied phase.2.lr.
        overrides = [*self.overrides, *sorted(varied, key=lambda each: "." in each.partition("=")[0])]
        epochs = self.epochs
        if "epochs" in values:
            if not re.fullmatch(r"[0-9]{1,9}", values["epochs"]):
                raise UserError(f"--vary epochs: {values['epochs']} is not a whole number. Write epochs=10,20.")
            epochs = int(values["epochs"])
        words = ["--schedule", schedule, *(word for each in overrides for word in ("--set", each))]
        words += [] if epochs is None else ["--epochs", str(epochs)]
        with naming(words):
            recipe = load_recipe(schedule, overrides, epochs)
        warnings += [*override_warnings(schedule, overrides), *recipe.warnings()]
        return GridPoint(recipe, words, label)


def split_values(text: str) -> list[str]:
    """Split at the commas that lie outside lists, tables and quotes."""
    values = [""]
    depth = 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def check_point(point: GridPoint, data: str, store: Store, continues: bool = False) -> None:
    """Check the sizes, classes, code and weights that its recipe names."""
    from fastimagenet.models.build import require_known
    from fastimagenet.training.objective import objective_taking
    from fastimagenet.training.optimizers.external import find_optimizer

    recipe = point.recipe
    sizes_to_read(store, recipe, None)
    if not location_of(data).remote:  # its labels are not here yet
        subset(store, recipe.classes or None, recipe.fraction, recipe.holdout).split("val")
    require_known(recipe.arch)
    if recipe.optimizer not in BUILT_IN_OPTIMIZERS:
        find_optimizer(recipe.optimizer, recipe.optimizer_options)
    for key, reference in recipe.user_code():
        user_code.load(key, reference)
    if recipe.objective and recipe.objective_options:
        objective_taking(recipe.objective, recipe.objective_options)
    for key, weights in weights_named_in(recipe, continues).items():
        if not is_there(weights):
            raise UserError(f"{key} names {weights}, which does not exist. Give a run folder or a weights file.")


@contextmanager
def naming(words: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{error}\nThat is for the runs with {shlex.join(words)}. Nothing was started.") from None
