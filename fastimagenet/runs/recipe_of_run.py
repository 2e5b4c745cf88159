"""The recipe that a command means. A run keeps the version of a built-in recipe that it began with."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fastimagenet.recipe import Recipe, load_recipe, parse_recipe
from fastimagenet.recipe.keys import RecipeError
from fastimagenet.recipe.recipe import earlier_versions
from fastimagenet.recipe.written import Overrides
from fastimagenet.runs.locate import find_run_info

log = logging.getLogger(__name__)


def recipe_of_run(
    run: str | Path | None,
    schedule: str | Path | Recipe,
    overrides: Overrides,
    epochs: int | None,
    references: Mapping[str, str] | None = None,
) -> Recipe:
    """`references` name the objects that a program gave, by recipe key."""

    def load(version: str | Path | Recipe) -> Recipe:
        return load_recipe(load_recipe(version, overrides, epochs), references or {})

    recipe = load(schedule)
    if run and (versions := earlier_versions(schedule)) and (info := find_run_info(run)):
        stored = parse_recipe(info.recipe)
        for version in [schedule, *versions]:
            with suppress(RecipeError):  # the overrides may not fit this version
                candidate = load(version)
                if stored == (candidate if candidate.ranks == stored.ranks else candidate.rescaled(stored.ranks)):
                    if candidate != recipe:
                        log.info("%s has changed since this run began. The run keeps its own recipe.", schedule)
                    return candidate
    return recipe
