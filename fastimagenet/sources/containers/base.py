"""Files and folders, wherever they are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, Protocol

from fastimagenet.sources.names import is_image, is_litter

MAX_FILE_BYTES = 256 << 20


class UnreadableImageError(Exception):
    """One image is at fault, so --skip-bad may leave it out."""


class Readable(Protocol):
    """A reference to bytes that is cheap to send to a worker, which then reads them."""

    @property
    def nbytes(self) -> int: ...

    @property
    def remote(self) -> bool: ...

    def read(self) -> bytes: ...


class File(Readable, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def location(self) -> str: ...

    def open(self) -> IO[bytes]: ...

    def read_part(self, offset: int, length: int) -> bytes: ...


class Part(NamedTuple):
    file: File
    offset: int
    nbytes: int

    @property
    def remote(self) -> bool:
        return self.file.remote

    def read(self) -> bytes:
        return self.file.read_part(self.offset, self.nbytes)


class Absent(NamedTuple):
    """An image that cannot be read. Reading it raises, so that it is reported in order with the others."""

    reason: str
    nbytes: int = 0
    remote: bool = False

    def read(self) -> bytes:
        raise UnreadableImageError(self.reason)


Content = bytes | Readable


def too_large(nbytes: int) -> Absent:
    return Absent(f"it has {nbytes:,} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB")


def read_content(content: Content) -> bytes:
    if isinstance(content, bytes):
        return content
    return (too_large(content.nbytes) if content.nbytes > MAX_FILE_BYTES else content).read()


class Folder(Protocol):
    @property
    def name(self) -> str: ...

    def listing(self) -> "Listing": ...


@dataclass
class Listing:
    """The contents of one folder, sorted by name, without hidden and system files."""

    name: str
    location: str
    folders: list[Folder]
    files: list[File]

    def __post_init__(self) -> None:
        self.folders = sorted((each for each in self.folders if not is_litter(each.name)), key=lambda each: each.name)
        self.files = sorted((each for each in self.files if not is_litter(each.name)), key=lambda each: each.name)

    @property
    def images(self) -> list[File]:
        return [file for file in self.files if is_image(file.name)]

    def file(self, name: str) -> File | None:
        return next((file for file in self.files if file.name.lower() == name.lower()), None)

    def below(self, *names: str) -> "Listing | None":
        if not names:
            return self
        folder = next((each for each in self.folders if each.name.lower() == names[0].lower()), None)
        return folder.listing().below(*names[1:]) if folder else None

    def walk_images(self, prefix: str = "") -> Iterator[tuple[str, File]]:
        """The images at any depth, each with its path from here."""
        for file in self.images:
            yield prefix + file.name, file
        for folder in self.folders:
            yield from folder.listing().walk_images(f"{prefix}{folder.name}/")

    def has_images(self) -> bool:
        return any(self.walk_images())
