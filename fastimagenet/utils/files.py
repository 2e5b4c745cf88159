"""Where results go, and writing them safely.

Every command checks its output paths before the work, with `checked_file` or `checked_folder`. A result goes to this
machine, through a link and not over it. Missing folders are made when it is written, and it appears only when whole.
"""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rich.filesize import decimal

from fastimagenet.errors import UserError

LOCK_NAME = ".lock"
PARTIAL_SUFFIX = ".partial"
_SLUG_BYTES = 56  # four of them fit in a name of 255

log = logging.getLogger(__name__)


def user_path(given: str | os.PathLike[str]) -> Path:
    """Read a path as a shell would have, since none expands the ~ of --out=~/run or of a path in a file."""
    return Path(os.path.expanduser(given))  # Path's own method fails on a name such as ~draft


def checked_file(option: str, given: str | os.PathLike[str], *suffixes: str, replaces: str | None = None) -> Path:
    """Return the file that `option` is to write, whose name must have one of `suffixes`, if there are any.

    A file that is already there is refused, unless it begins with `replaces`, as the option's earlier ones do.
    """
    path = _local(option, given)
    if str(given).endswith("/") or (os.path.lexists(path) and not path.is_file()):
        raise UserError(
            f"{option} needs a file, and {given or '.'} is a folder or a device. Give the name of a new file."
        )
    if suffixes and Path(given).suffix.lower() not in suffixes:
        raise UserError(f"{option} cannot write {given}. End its name with {' or '.join(suffixes)}.")
    if path.exists():
        if replaces is None:
            raise UserError(f"{given} already exists. Delete it, or give another name.")
        with path.open("rb") as file:
            if file.read(len(replaces)) not in (b"", replaces.encode()):
                raise UserError(f"{given} exists, and {option} did not write it. Delete it, or give another name.")
    _require_writable(path.parent, given)
    return path


def checked_folder(option: str, given: str | os.PathLike[str]) -> Path:
    """Return the folder that `option` is to write in."""
    path = _local(option, given)
    if path.exists() and not path.is_dir():
        raise UserError(f"{given} is a file. Give {option} a folder to write in.")
    _require_writable(path, given)
    return path


def require_distinct(files: Mapping[str, Path]) -> None:
    """Refuse two options, the keys of `files`, that would write the same file."""
    if len(set(files.values())) < len(files):
        raise UserError(f"{' and '.join(files)} name the same file. Give each a file of its own.")


def _local(option: str, given: str | os.PathLike[str]) -> Path:
    if "://" in str(given):
        raise UserError(f"{option} cannot write to {given}. Give a path on this machine.")
    return Path(os.path.realpath(user_path(given)))


def _require_writable(folder: Path, given: object) -> None:
    folder = next(each for each in (folder, *folder.parents) if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UserError(f"{given} cannot be written, since {folder} is no folder that you can write in. Give another.")


def write_result(path: Path, content: bytes | str) -> None:
    """Write a file that the user asked for: through a link, and in folders that may be missing."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


def write_atomically(path: Path, content: bytes | str | list[memoryview]) -> None:
    """Replace `path` with `content`. A list is written piece after piece, which spares joining them."""
    content = content.encode() if isinstance(content, str) else content
    with writing_atomically(path) as file:
        file.writelines(content if isinstance(content, list) else [content])


@contextmanager
def writing_atomically(path: Path, *, replace: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that then becomes `path`. A reader, even after a power cut, finds the old content or the new.

    Without `replace`, a file that has appeared at `path` stays, and an error says where ours is.
    """
    partial = (path.name if replace else secrets.token_hex(4)) + PARTIAL_SUFFIX
    with ExitStack() as held:
        try:
            # By descriptor, so that the file ends up where it began even if the folder is renamed meanwhile.
            folder = os.open(path.parent, os.O_RDONLY)
            held.callback(os.close, folder)
            removal = held.enter_context(ExitStack())
            removal.callback(_remove_if_there, partial, folder)
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o666, dir_fd=folder)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not replace and os.path.lexists(path):
                removal.pop_all()
                raise UserError(f"Something else has made {path} meanwhile. Ours is {path.with_name(partial)}.")
            os.replace(partial, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        os.fsync(folder)


def _remove_if_there(name: str, folder: int) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)


@contextmanager
def replacing_files(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield an empty folder. Those of `names` that are written there then replace all of `names` in `folder`.

    All the old ones go before any new one comes, so that even a kill cannot leave some of each.
    """
    staging = folder / f".files{PARTIAL_SUFFIX}"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
        written = [name for name in names if (staging / name).exists()]
        for name in written:
            with (staging / name).open("rb") as file:
                os.fsync(file.fileno())
        for name in reversed(names):
            (folder / name).unlink(missing_ok=True)
        for name in written:
            (staging / name).rename(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


class HeldFolder:
    """The folder of a `sole_writer`, which is followed if it is renamed."""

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
    import filelock  # it is slow to load, and --help does without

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


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "fastimagenet"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastimagenet"


def slug(text: str, keep: str = "") -> str:
    """Shorten `text`, and replace all but letters, digits and the characters of `keep` with hyphens."""
    words = "".join(each if each.isalnum() or each in keep else "-" for each in text)
    return re.sub("-+", "-", words).encode()[:_SLUG_BYTES].decode(errors="ignore").strip("-.")
