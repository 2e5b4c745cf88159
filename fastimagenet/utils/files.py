"""Writing files safely, and checking the paths that users give."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
from rich.filesize import decimal

from fastimagenet.errors import UserError

log = logging.getLogger(__name__)


LOCK_NAME = ".lock"
PARTIAL_SUFFIX = ".partial"


def user_path(given: str | os.PathLike[str]) -> Path:
    """Read a path as a shell would have, since none expands the ~ of --out=~/run or of a path in a file."""
    return Path(os.path.expanduser(given))  # Path's own method fails on a name such as ~draft


def write_atomically(path: Path, content: bytes | str | list[memoryview]) -> None:
    """Replace `path` so that a reader, even after a power cut, finds the old content or the new.

    A list is written piece after piece, which spares joining them.
    """
    content = content.encode() if isinstance(content, str) else content
    partial = path.name + PARTIAL_SUFFIX
    with ExitStack() as held:
        try:
            # By descriptor, so that the file ends up where it began even if the folder is renamed meanwhile.
            folder = os.open(path.parent, os.O_RDONLY)
            held.callback(os.close, folder)
            held.callback(_remove_if_there, partial, folder)
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o666, dir_fd=folder)) as file:
                file.writelines(content if isinstance(content, list) else [content])
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        os.fsync(folder)


def _remove_if_there(name: str, folder: int) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)


@contextmanager
def ascii_path(path: Path) -> Iterator[Path]:
    """Yield a way to the file for a library that refuses a path that is not UTF-8, as safetensors does."""
    if str(path).isascii():
        yield path
    else:
        with path.open("rb") as file:
            yield Path(f"/proc/self/fd/{file.fileno()}")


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


class HeldFolder:
    def __init__(self, path: Path, descriptor: int) -> None:
        # Absolute, since the user's code may change the working directory.
        self._path = path.absolute()
        self._descriptor = descriptor
        self.moved = False
        self._held = True

    @property
    def path(self) -> Path:
        """Where the folder is now. Ask again for each write."""
        if self._held and not self._is_at(self._path):
            now = Path(os.readlink(f"/proc/self/fd/{self._descriptor}"))
            if not self._is_at(now):
                raise UserError(
                    f"{self._path} was deleted, or moved to another disk or from another machine, while it was being "
                    "written. If it was moved, run the same command with its new name to go on."
                )
            log.warning("%s was renamed while it was being written. It is now %s.", self._path, now)
            self._path = now
            self.moved = True
        return self._path

    def let_go(self) -> None:
        self._held = False

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False


@contextmanager
def sole_writer(folder: Path) -> Iterator[HeldFolder]:
    """Create `folder` and keep other processes from writing it. The lock dies with its holder."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        descriptor = os.open(folder, os.O_RDONLY)
        held.callback(os.close, descriptor)
        try:
            # By descriptor, since some versions of filelock delete the file at the end, whoever has its name by then.
            held.enter_context(filelock.FileLock(f"/proc/self/fd/{descriptor}/{LOCK_NAME}").acquire(blocking=False))
        except filelock.Timeout:
            raise UserError(
                f"Another fastimagenet process is writing {folder}. Wait for it, stop it, or choose another folder."
            ) from None
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder)) from error
        ours = HeldFolder(folder, descriptor)
        held.callback(ours.let_go)
        yield ours


_MAX_BYTES = 56  # four of them fit in a name of 255


def slug(text: str, keep: str = "") -> str:
    """Shorten `text`, and replace all but letters, digits and the characters of `keep` with hyphens."""
    words = "".join(each if each.isalnum() or each in keep else "-" for each in text)
    return re.sub("-+", "-", words).encode()[:_MAX_BYTES].decode(errors="ignore").strip("-.")


def checked_output(option: str, given: str, start: str) -> Path:
    """Return the path to write. A file that is there must be empty or begin with `start`, as our earlier ones do."""
    if "://" in given:
        raise UserError(f"{option} cannot write to {given}. Give a file on this machine.")
    path = Path(os.path.realpath(os.path.expanduser(given)))  # or writing would replace a link, and not its file
    if given.endswith("/") or (os.path.lexists(path) and not path.is_file()):
        raise UserError(f"{option} needs a file, and {given or '.'} is not one. Give the name of a new file.")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(start)) not in (b"", start.encode()):
                raise UserError(f"{given} exists, and {option} did not write it. Delete it, or give another name.")
    folder = next(parent for parent in path.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UserError(f"{given} cannot be written, since {folder} is no folder that you can write in. Give another.")
    return path
