"""File handling that survives being killed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
from rich.filesize import decimal

from fastimagenet.errors import UserError

LOCK_NAME = ".lock"
PARTIAL_SUFFIX = ".partial"


def write_atomically(path: Path, content: bytes | str | list[memoryview]) -> None:
    """Replace `path` so that a reader, even after a power cut, finds the old content or the new.

    A list is written piece after piece, which spares joining them.
    """
    content = content.encode() if isinstance(content, str) else content
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            file.writelines(content if isinstance(content, list) else [content])
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fastimagenet"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastimagenet"


def check_free_space(folder: Path, needed: int, advice: str) -> int:
    """The free bytes at `folder`, of which there must be `needed`."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The store needs about {decimal(needed)} more, and {folder} has {decimal(free)} free. {advice}"
        )
    return free


def is_unused(folder: Path) -> bool:
    """Whether `folder` is absent or holds nothing that writing into it could harm."""
    return not folder.exists() or all(
        entry.name.startswith(".") or entry.name == "lost+found" or entry.name.endswith(PARTIAL_SUFFIX)
        for entry in folder.iterdir()
    )


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other processes from writing it. The lock dies with its holder."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"Another fastimagenet process is writing {folder}. Wait for it, stop it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()
