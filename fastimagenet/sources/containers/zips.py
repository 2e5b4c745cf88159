"""A zip as a folder. Its index is read once; workers then fetch and inflate members side by side."""

import io
import struct
import zipfile
from typing import IO, NamedTuple

from isal import isal_zlib

from fastimagenet.errors import UserError
from fastimagenet.sources.containers.base import File, Folder, Listing, UnreadableImageError, read_content
from fastimagenet.sources.names import path_parts

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of the name and the extra field
_USUAL_HEADER_BYTES = 512
_ENCRYPTED = 0x1
# Kaggle's ImageNet has half a million XML files of boxes, which would take a quarter of the index's memory.
_NEVER_READ = ".xml"


class ZipMember(NamedTuple):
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


class ZipFolder:
    def __init__(self, name: str, location: str) -> None:
        self.name, self._location = name, location
        self.folders: dict[str, ZipFolder] = {}
        self.files: dict[str, File] = {}

    def folder(self, name: str) -> "ZipFolder":
        if name not in self.folders:
            self.folders[name] = ZipFolder(name, f"{self._location}/{name}")
        return self.folders[name]

    def listing(self) -> Listing:
        return Listing(self.name, self._location, list(self.folders.values()), list(self.files.values()))


def open_zip(file: File) -> Folder:
    root = ZipFolder(file.name[: -len(".zip")], file.location)
    members = _read_index(file)
    members.reverse()
    while members:  # each of zipfile's records is freed as its smaller one is made
        member = members.pop()
        if member.flag_bits & _ENCRYPTED or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            how = "a password" if member.flag_bits & _ENCRYPTED else "a compression other than deflate"
            raise UserError(f"{file.location} has {how}. Unzip it, and give the folder as SRC.")
        folder, parts = root, path_parts(member.filename)
        name = parts.pop() if parts and not member.filename.endswith(("/", "\\")) else None
        for part in parts:
            folder = folder.folder(part)
        if name and not name.endswith(_NEVER_READ):
            sizes, deflated = (member.compress_size, member.file_size), member.compress_type == zipfile.ZIP_DEFLATED
            folder.files[name] = ZipMember(file, name, member.header_offset, *sizes, member.CRC, deflated)
    return root


def _read_index(file: File) -> list[zipfile.ZipInfo]:
    try:
        # macOS and Info-ZIP write UTF-8 names without saying so.
        with file.open() as stream, zipfile.ZipFile(stream, metadata_encoding="utf-8") as archive:
            archive.NameToInfo.clear()
            return archive.infolist()
    except UnicodeDecodeError:
        raise UserError(f"The names in {file.location} are not UTF-8. Unzip it, and give the folder as SRC.") from None
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise UserError(f"{file.location} is cut short or damaged ({error}). Download it again.") from None
