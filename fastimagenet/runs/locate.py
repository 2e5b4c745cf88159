"""DATA and RUN as users give them: a path, or an s3:// address."""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from fastimagenet.data.store.format import Size, parse_size
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.staging import StagedStore, describe_store, stage
from fastimagenet.data.store.subset import size_to_read, subset
from fastimagenet.errors import UserError
from fastimagenet.recipe import Recipe
from fastimagenet.runs.run_folder import WEIGHTS_NAME, RunFolder, RunInfo, has_final_weights, is_run_file, parse_info
from fastimagenet.storage import location_of
from fastimagenet.storage.s3 import S3Prefix, is_s3
from fastimagenet.utils.files import user_path

_downloads: ContextVar[tuple[ExitStack, dict[object, Path]] | None] = ContextVar("downloads", default=None)


def absolute(address: str) -> str:
    return location_of(address).absolute


def split_key(weights: str) -> tuple[str, str | None]:
    """Split FILE#key, unless the whole is a file's name."""
    file, mark, key = weights.rpartition("#")
    return (file, key) if mark and file and "/" not in key and not location_of(weights).exists() else (weights, None)


def is_finished(run: str) -> bool:
    return location_of(run).exists(WEIGHTS_NAME) if is_s3(run) else has_final_weights(user_path(run))


def find_store(data: str | Path) -> Store:
    return describe_store(str(data)) if is_s3(data) else Store(user_path(data))


def find_run_info(run: str | Path) -> RunInfo | None:
    if not is_s3(run):
        return RunFolder(user_path(run)).read_info()
    content = location_of(run).read("run.json")
    return None if content is None else parse_info(content, f"{run}/run.json")


def sizes_to_read(store: Store, recipe: Recipe, run: str | Path | None) -> dict[str, list[Size]]:
    """Return, by split, the stored sizes that the run has recorded, or those that a new run will choose."""
    subset(store, recipe.classes or None)  # a misspelt class is refused before staging or renting machines
    pins = info.sources if run and (info := find_run_info(run)) else {}
    sizes: dict[str, list[Size]] = {}
    for split, wanted_sizes in recipe.stored_sizes().items():
        pinned = {wanted: parse_size(str(pin.size)) for wanted, pin in pins.get(split, {}).items()}
        sizes.setdefault("train" if recipe.holdout else split, []).extend(
            size_to_read(store, split, pinned.get(str(wanted), wanted), bool(recipe.holdout)) for wanted in wanted_sizes
        )
    if "val" in store.manifest.splits:
        sizes.setdefault("val", [])  # for its catalog, since its images never count as trained on
    return sizes


def local_store(data: str | Path, recipe: Recipe, run: str | Path | None) -> Store:
    """Return the store to train from, staged first if it is on S3."""
    store = find_store(data)
    return staged(data, store, sizes_to_read(store, recipe, run)) if is_s3(data) else store


def staged(data: str | Path, store: Store, sizes: Mapping[str, Collection[Size]]) -> Store:
    """Return `store`, or if it is on S3, a local copy that has `sizes`."""
    return StagedStore(stage(str(data), store.manifest, sizes)) if is_s3(data) else store


@contextmanager
def local_copy(location: str, only: Collection[str] | None = None) -> Iterator[Path]:
    """Yield a local path for a run folder or a file, downloading it if it is on S3. `only` names the files wanted."""
    if not is_s3(location):
        yield user_path(location)
        return
    with ExitStack() as own:
        held, copies = _downloads.get() or (own, {})
        if (key := (location, only and tuple(only))) not in copies:
            scratch = held.enter_context(tempfile.TemporaryDirectory(prefix="fastimagenet-"))
            copies[key] = _download(location, only, Path(scratch))
        yield copies[key]


@contextmanager
def keeping_downloads() -> Iterator[None]:
    """Within this, `local_copy` fetches an address once. So the weights that are recorded are those that are loaded."""
    with ExitStack() as held:
        held.callback(_downloads.reset, _downloads.set((held, {})))
        yield


def _download(location: str, only: Collection[str] | None, scratch: Path) -> Path:
    remote = S3Prefix.at(location)
    copy = scratch / Path(remote.address).name
    names = [name for name in remote.names() if is_run_file(name)]
    if only is None and WEIGHTS_NAME in names:
        only = [WEIGHTS_NAME]
    for name in (name for name in names if only is None or name in only):
        remote.download(name, copy / name)
    if not names and (file := remote.as_file()):
        remote.parent.download(file.name, copy)
    if not copy.exists():
        raise UserError(f"There is no run or file at {location} yet. Check the address.")
    return copy
