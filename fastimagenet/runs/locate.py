"""Finding the run, the store and the weights that a command names, at a path or at an s3:// address."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from fastimagenet.data.store.format import Size, parse_size
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.staging import StagedStore, describe_store, stage
from fastimagenet.data.store.subset import size_to_read, subset
from fastimagenet.recipe import Recipe, load_recipe, parse_recipe
from fastimagenet.recipe.keys import RecipeError
from fastimagenet.recipe.recipe import earlier_versions
from fastimagenet.recipe.written import Overrides
from fastimagenet.runs import COPIED_BACK_VARIABLE
from fastimagenet.runs.inputs import RunInfo
from fastimagenet.runs.mirror import Mirror
from fastimagenet.runs.run_folder import (
    INFO_NAME,
    WEIGHTS_NAME,
    RunFolder,
    has_final_weights,
    is_needed_to_resume,
    parse_info,
)
from fastimagenet.storage import location_of
from fastimagenet.utils.files import sole_writer, user_path

log = logging.getLogger(__name__)

_downloads: ContextVar[tuple[ExitStack, dict[str, Path]] | None] = ContextVar("downloads", default=None)


def absolute(address: str) -> str:
    return location_of(address).absolute


def local_path_of(address: str | Path) -> Path | None:
    return None if location_of(address).remote else user_path(address)


# Runs.


@contextmanager
def writing_run(run: str | Path) -> Iterator[tuple[RunFolder, Callable[[], None]]]:
    """Yield a folder that this process alone may write, and a function that brings it up to date if it is on S3."""
    if root := local_path_of(run):
        with sole_writer(root) as held:
            yield RunFolder(held, shown_as=str(root)), lambda: None
    else:
        with Mirror(str(run)) as mirror:
            yield mirror.folder, mirror.push


def is_finished(run: str) -> bool:
    return location_of(run).exists(WEIGHTS_NAME) if location_of(run).remote else has_final_weights(user_path(run))


def is_kept_elsewhere(run: str | Path) -> bool:
    """Whether the user gets only a copy of the run folder, so that files written anywhere else would be lost."""
    return location_of(run).remote or COPIED_BACK_VARIABLE in os.environ


def find_run_info(run: str | Path) -> RunInfo | None:
    if not location_of(run).remote:
        return RunFolder(user_path(run)).read_info()
    content = location_of(run).read(INFO_NAME)
    return None if content is None else parse_info(content, str(run))


def recipe_of_run(
    run: str | Path | None,
    schedule: str | Path | Recipe,
    overrides: Overrides,
    epochs: int | None,
    references: Mapping[str, str] | None = None,
) -> Recipe:
    """Return the recipe that a command means. A run keeps the version of a built-in one that it began with.

    `references` name the objects that a program gave, by recipe key.
    """

    def load(version: str | Path | Recipe) -> Recipe:
        return load_recipe(load_recipe(version, overrides, epochs), references or {})

    recipe = load(schedule)
    versions = earlier_versions(schedule)
    # A run that an earlier release shortened has kept the lr_at of its recipe.
    written_lr_at = load_recipe(schedule, overrides).lr_at if epochs else recipe.lr_at
    if run and (versions or written_lr_at != recipe.lr_at) and (info := find_run_info(run)):
        stored = parse_recipe(info.recipe)
        for version in [schedule, *versions]:
            with suppress(RecipeError):  # the overrides may not fit this version
                candidate = load(version)
                if stored.lr_at == written_lr_at:
                    candidate = candidate.model_copy(update={"lr_at": stored.lr_at})
                if stored == (candidate if candidate.ranks == stored.ranks else candidate.rescaled(stored.ranks)):
                    if candidate != recipe:
                        log.info("%s has changed since this run began. The run keeps its own recipe.", schedule)
                    return candidate
    return recipe


# Stores.


def find_store(data: str | Path) -> Store:
    return describe_store(str(data)) if location_of(data).remote else Store(user_path(data))


def sizes_to_read(store: Store, recipe: Recipe, run: str | Path | None) -> dict[str, list[Size]]:
    """Return, by split, the stored sizes that the run has recorded, or those that a new run will choose."""
    subset(store, recipe.classes or None)  # a misspelt class is refused before staging or renting machines
    recorded = info.sources if run and (info := find_run_info(run)) else {}
    sizes: dict[str, list[Size]] = {}
    for split, wanted_sizes in recipe.stored_sizes().items():
        chosen = {wanted: parse_size(str(each.size)) for wanted, each in recorded.get(split, {}).items()}
        sizes.setdefault("train" if recipe.holdout else split, []).extend(
            size_to_read(store, split, chosen.get(str(wanted), wanted), bool(recipe.holdout)) for wanted in wanted_sizes
        )
    if "val" in store.manifest.splits:
        sizes.setdefault("val", [])  # for its catalog, since its images never count as trained on
    return sizes


def local_store(data: str | Path, recipe: Recipe, run: str | Path | None) -> Store:
    """Return the store to train from, staged first if it is on S3."""
    store = find_store(data)
    return staged(data, store, sizes_to_read(store, recipe, run)) if location_of(data).remote else store


def staged(data: str | Path, store: Store, sizes: Mapping[str, Collection[Size]]) -> Store:
    """Return `store`, or if it is on S3, a local copy that has `sizes`."""
    return StagedStore(stage(str(data), store.manifest, sizes)) if location_of(data).remote else store


# Weights.


def split_key(weights: str) -> tuple[str, str | None]:
    """Split FILE#key, unless the whole is a file's name."""
    file, mark, key = weights.rpartition("#")
    return (file, key) if mark and file and "/" not in key and not location_of(weights).exists() else (weights, None)


@contextmanager
def local_copy(address: str) -> Iterator[Path]:
    """Yield a local path to a file, or to a run folder with its final weights or else all that it has."""

    def wanted(names: list[str]) -> list[str]:
        return [WEIGHTS_NAME] if WEIGHTS_NAME in names else list(filter(is_needed_to_resume, names))

    with ExitStack() as own:
        held, copies = _downloads.get() or (own, {})
        if address not in copies:
            copies[address] = held.enter_context(location_of(address).fetched(wanted))
        yield copies[address]


@contextmanager
def keeping_downloads() -> Iterator[None]:
    """Within this, `local_copy` fetches an address once. So the weights that are recorded are those that are loaded."""
    with ExitStack() as held:
        held.callback(_downloads.reset, _downloads.set((held, {})))
        yield
