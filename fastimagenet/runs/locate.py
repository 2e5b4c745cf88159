"""DATA and RUN as users give them: a path, or an s3:// address."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from fastimagenet.errors import UserError
from fastimagenet.runs.run_folder import RunFolder, RunInfo, is_run_file, parse_info
from fastimagenet.schedule import Recipe
from fastimagenet.storage.s3 import S3Prefix, is_s3
from fastimagenet.store.format import Size, parse_size
from fastimagenet.store.reader import Store
from fastimagenet.store.staging import describe_store, stage


def tidy(location: str) -> str:
    """One spelling for each folder, since jobs are found by their RUN."""
    return S3Prefix(location).url if is_s3(location) else str(Path(location))


def absolute(location: str) -> str:
    return location if is_s3(location) else str(Path(location).expanduser().resolve())


def is_finished(run: str) -> bool:
    return (
        bool(S3Prefix(run).tag_of("model.safetensors"))
        if is_s3(run)
        else RunFolder(Path(absolute(run))).weights_path.exists()
    )


def find_store(data: str | Path) -> Store:
    return describe_store(str(data)) if is_s3(data) else Store(Path(data).expanduser())


def find_run_info(run: str | Path) -> RunInfo | None:
    if not is_s3(run):
        return RunFolder(Path(run).expanduser()).read_info()
    content = S3Prefix(str(run)).read("run.json")
    return None if content is None else parse_info(content, f"{run}/run.json")


def sizes_to_read(store: Store, recipe: Recipe, run: str | Path | None) -> dict[str, list[Size]]:
    """By split: the sizes that the run has pinned, or for a new run those that it will choose."""
    pins = info.sources if run and (info := find_run_info(run)) else {}
    sizes: dict[str, list[Size]] = {}
    for split, wanted_sizes in recipe.stored_sizes().items():
        pinned = {wanted: parse_size(str(pin.size)) for wanted, pin in pins.get(split, {}).items()}
        sizes[split] = [store.size_at_least(split, pinned.get(str(wanted), wanted)) for wanted in wanted_sizes]
    return sizes


def local_store(data: str | Path, recipe: Recipe, run: str | Path | None) -> Store:
    """The store to train from, staged first if it is on S3."""
    store = find_store(data)
    return Store(stage(str(data), store.manifest, sizes_to_read(store, recipe, run))) if is_s3(data) else store


@contextmanager
def local_copy(location: str, only: Collection[str] | None = None) -> Iterator[Path]:
    """For reading a run folder, or one file, that may be on S3. `only` limits which of a folder's files come."""
    if not is_s3(location):
        yield Path(location)
        return
    parent, _, last = tidy(location).rpartition("/")
    with tempfile.TemporaryDirectory(prefix="fastimagenet-") as scratch:
        copy, remote = Path(scratch) / Path(last).name, S3Prefix(location)
        names = [name for name in remote.names() if is_run_file(name)]
        if only is None and "model.safetensors" in names:
            only = ["model.safetensors"]
        for name in (name for name in names if only is None or name in only):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(remote.read(name) or b"")
        if not names and is_s3(parent) and (content := S3Prefix(parent).read(last)) is not None:
            copy.write_bytes(content)
        if not copy.exists():
            raise UserError(f"There is no run or file at {location} yet. Check the address.")
        yield copy
