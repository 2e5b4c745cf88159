"""Files and folders, wherever they are: on a disk, on S3, in a zip or in a tar."""

import bz2
import errno
import io
import logging
import lzma
import math
import os
import struct
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, Self

from isal import igzip, isal_zlib

from fastimagenet.data.sources.names import is_image, is_litter, path_parts
from fastimagenet.errors import UserError
from fastimagenet.storage.s3 import S3Prefix

MAX_FILE_BYTES = 256 << 20
_MAX_TEXT_BYTES = 128 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of the name and the extra field
_USUAL_HEADER_BYTES = 512
_ENCRYPTED = 0x1
# Kaggle's ImageNet has half a million XML files of boxes, which would take a quarter of the index's memory.
_NEVER_READ = ".xml"
# ISA-L inflates several times faster than zlib, and one process has to do it for all the workers.
_DECOMPRESSORS: Mapping[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": igzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}

log = logging.getLogger(__name__)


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


class _FilePart(NamedTuple):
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


def _too_large(nbytes: int) -> Absent:
    return Absent(f"it has {nbytes:,} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB")


def read_content(content: Content) -> bytes:
    if isinstance(content, bytes):
        return content
    return (_too_large(content.nbytes) if content.nbytes > MAX_FILE_BYTES else content).read()


def read_text(file: File) -> str:
    if file.nbytes > _MAX_TEXT_BYTES:
        raise UserError(f"{file.location} is over {_MAX_TEXT_BYTES >> 20} MiB, too large for a list. Give a text file.")
    try:
        with io.TextIOWrapper(file.open(), encoding="utf-8-sig") as text:
            return text.read()
    except UnicodeDecodeError:
        raise UserError(f"{file.location} is not UTF-8 text. Save it again as text or CSV in UTF-8.") from None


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


class LocalFile(NamedTuple):
    name: str
    location: str
    remote: bool = False

    @property
    def nbytes(self) -> int:
        try:
            return os.stat(self.location).st_size
        except OSError:
            return 0  # reading it says why

    def open(self) -> IO[bytes]:
        return open(self.location, "rb")

    def read(self) -> bytes:
        try:
            with open(self.location, "rb", buffering=0) as file:
                return file.readall()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR):
                raise
            raise UnreadableImageError(f"{error.strerror}: {os.path.realpath(self.location)}") from None

    def read_part(self, offset: int, length: int) -> bytes:
        with open(self.location, "rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)


class LocalFolder(NamedTuple):
    name: str
    location: str
    store: str | None = None  # the real path of a folder, at any depth, that is no part of the set
    skips_bad_links: bool = False  # which is safe where folders are not classes

    def listing(self) -> Listing:
        folders: list[Folder] = []
        files: list[File] = []
        with os.scandir(self.location) as entries:
            for entry in entries:
                is_link = entry.is_symlink()
                name = _as_text(entry.name)
                if is_link and not is_litter(name) and (fault := self._fault_of(entry)):
                    if not self.skips_bad_links:
                        raise UserError(f"{fault} Mend or remove the link.")
                    log.warning("%s Skipping it.", fault)
                elif os.path.isdir(entry) if is_link else entry.is_dir():  # the entry raises for a link in a loop
                    if not self._is_store(entry):
                        folders.append(self._replace(name=name, location=entry.path))
                elif is_link or entry.is_file():
                    files.append(LocalFile(name, entry.path))
        return Listing(self.name, self.location, folders, files)

    def _is_store(self, entry: os.DirEntry[str]) -> bool:
        if self.store is None or not (entry.is_symlink() or self.store.endswith(entry.name)):
            return False  # without resolving the path of every class
        return os.path.realpath(entry) == self.store

    def _fault_of(self, link: os.DirEntry[str]) -> str | None:
        if os.path.isdir(link):
            above = Path(self.location).absolute()
            if any(os.path.samefile(each, link) for each in (above, *above.parents)):
                return f"The link {link.path} leads back to a folder that holds it."
        elif "." not in link.name and not os.path.isfile(link):
            # A class or a split on a disk that is not mounted would otherwise vanish, and shift the labels.
            return f"The link {link.path} leads to {os.readlink(link)}, which is gone."
        return None


def _as_text(name: str) -> str:
    """An ASCII locale says nothing of accents, so such names are read as UTF-8, as on most machines."""
    if name.isascii() or sys.getfilesystemencoding() != "ascii":
        return name
    return os.fsencode(name).decode(errors="surrogateescape")


class RemoteFolder(NamedTuple):
    location: S3Prefix

    @property
    def name(self) -> str:
        return self.location.prefix[:-1].rpartition("/")[2]

    def listing(self) -> Listing:
        folders, files = self.location.children()
        return Listing(self.name, self.location.address, [*map(RemoteFolder, folders)], [*files])


class _ZipMember(NamedTuple):
    archive: File
    name: str
    offset: int
    packed_bytes: int
    nbytes: int
    crc: int
    deflated: bool

    @property
    def location(self) -> str:
        return f"{self.name} in {self.archive.location}"

    @property
    def remote(self) -> bool:
        return self.archive.remote

    def read(self) -> bytes:
        # zipfile would need the whole index in every worker, and an inflater a third as fast.
        block = self.archive.read_part(self.offset, _USUAL_HEADER_BYTES + min(self.packed_bytes, 2 * self.nbytes + 64))
        try:
            signature, *lengths = _LOCAL_HEADER.unpack_from(block)
            start = _LOCAL_HEADER.size + sum(lengths)
            if start > _USUAL_HEADER_BYTES:
                block += self.archive.read_part(self.offset + len(block), start)
            content = block[start : start + self.packed_bytes]
            if self.deflated:
                content = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS).decompress(content, self.nbytes + 1)
            if signature == b"PK\3\4" and isal_zlib.crc32(content) == self.crc:
                return content
        except (struct.error, isal_zlib.error):
            pass
        raise UnreadableImageError("the zip is damaged there")

    def open(self) -> IO[bytes]:
        try:
            return io.BytesIO(read_content(self))
        except UnreadableImageError as error:
            raise UserError(f"Cannot read {self.location}: {error}. Unzip it, or download it again.") from None

    def read_part(self, offset: int, length: int) -> bytes:
        return self.read()[offset : offset + length]


class ArchiveFolder:
    """A folder that is known from the paths of an archive's members."""

    def __init__(self, name: str, location: str) -> None:
        self.name = name
        self._location = location
        self._folders: dict[str, ArchiveFolder] = {}
        self.files: dict[str, File] = {}

    def folder(self, path: list[str]) -> "ArchiveFolder":
        """Return the folder at `path` from here, which is added if it is new."""
        here = self
        for name in path:
            if name not in here._folders:
                here._folders[name] = ArchiveFolder(name, f"{here._location}/{name}")
            here = here._folders[name]
        return here

    def listing(self) -> Listing:
        return Listing(self.name, self._location, list(self._folders.values()), list(self.files.values()))


def open_zip(file: File) -> Folder:
    root = ArchiveFolder(file.name[: -len(".zip")], file.location)
    members = _zip_index(file)
    members.reverse()
    while members:  # each of zipfile's records is freed as its smaller one is made
        member = members.pop()
        if member.flag_bits & _ENCRYPTED or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            how = "a password" if member.flag_bits & _ENCRYPTED else "a compression other than deflate"
            raise UserError(f"{file.location} has {how}. Unzip it, and give the folder as SRC.")
        parts = path_parts(member.filename)
        name = parts.pop() if parts and not member.filename.endswith(("/", "\\")) else None
        folder = root.folder(parts)
        if name and not name.endswith(_NEVER_READ):
            sizes = (member.compress_size, member.file_size)
            deflated = member.compress_type == zipfile.ZIP_DEFLATED
            folder.files[name] = _ZipMember(file, name, member.header_offset, *sizes, member.CRC, deflated)
    return root


def _zip_index(file: File) -> list[zipfile.ZipInfo]:
    try:
        # macOS and Info-ZIP write UTF-8 names without saying so.
        with file.open() as stream, zipfile.ZipFile(stream, metadata_encoding="utf-8") as archive:
            archive.NameToInfo.clear()
            return archive.infolist()
    except UnicodeDecodeError:
        raise UserError(f"The names in {file.location} are not UTF-8. Unzip it, and give the folder as SRC.") from None
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise UserError(f"{file.location} is cut short or damaged ({error}). Download it again.") from None


class Member(NamedTuple):
    """A file in a tar."""

    path: list[str]
    nbytes: int
    content: Content
    archive: str


class _StrictTarInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            # tarfile takes a missing or damaged header for the end, and would lose the rest without a word.
            raise tarfile.ReadError(str(error)) from None


def members(file: File, *, nested: bool = False) -> Iterator[Member]:
    """Yield the files in a tar. With `nested`, a member `a.tar` is read as a folder `a`."""
    try:
        with ExitStack() as files:
            stream = files.enter_context(file.open())
            start = stream.read(8)
            stream.seek(0)
            decompress = next((each for magic, each in _DECOMPRESSORS.items() if start.startswith(magic)), None)
            if decompress:
                stream = files.enter_context(decompress(stream, "rb"))
            in_place = file if isinstance(file, LocalFile) and not decompress else None
            yield from _read_tar(stream, in_place, file.location, [], nested)
            while decompress and stream.read(1 << 20):  # its checksum comes last
                pass
    except (tarfile.TarError, EOFError, OSError, isal_zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise UserError(
            f"{file.location} is cut short or damaged ({error}). Download it again and run the same command; "
            "finished work is kept."
        ) from None


def _read_tar(
    stream: IO[bytes], in_place: File | None, location: str, above: list[str], nested: bool, end: float = math.inf
) -> Iterator[Member]:
    """The tar that starts at `stream`'s position. It only seeks forwards, which a decompressor can do."""
    archive = tarfile.TarFile(fileobj=stream, tarinfo=_StrictTarInfo, encoding="utf-8")
    while header := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        if archive.offset > end:  # an inner tar that is cut short runs on into the next one
            raise tarfile.ReadError(f"{location} has no end")
        parts = path_parts(header.name)
        path = above + (parts[1:] if len(parts) > 1 and parts[:1] == above[-1:] else parts)  # a.tar may hold a/
        if header.isdir() or not path or any(map(is_litter, path)):
            continue
        if nested and header.isfile() and path[-1].endswith(".tar"):
            folder = [*path[:-1], path[-1][:-4]]
            yield from _read_tar(stream, in_place, f"{path[-1]} in {location}", folder, False, archive.offset)
            continue
        content: Content
        if not header.isfile() or header.issparse():
            content = Absent("it is a link; make the archive with `tar --dereference --hard-dereference`")
        elif header.size > MAX_FILE_BYTES:
            content = _too_large(header.size)
        elif in_place:
            content = _FilePart(in_place, header.offset_data, header.size)
        else:
            content = stream.read(header.size)
        # Looking at its last block now tells an archive that is cut short from a damaged image.
        if stream.tell() < archive.offset:
            stream.seek(archive.offset - 1)
            if not stream.read(1):
                raise tarfile.ReadError(f"it ends within {header.name}")
        yield Member(path, header.size, content, location)
