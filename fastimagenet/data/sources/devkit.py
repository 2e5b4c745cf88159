"""The ILSVRC 2012 devkit, packed or not. It numbers the classes in its own order, which is not the labels'."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from fastimagenet.data.sources.base import Classes
from fastimagenet.data.sources.containers import Content, Listing, members, read_content
from fastimagenet.data.sources.imagenet import IMAGES, validation_name
from fastimagenet.data.sources.label_lists import LabelList, Row
from fastimagenet.data.sources.names import is_tar
from fastimagenet.errors import UserError

_HEADER_BYTES = 128
_LITTLE_ENDIAN_LEVEL_5 = b"\x00\x01IM"
_COMPRESSED = 15
_CHARACTER_ARRAY = 4
# By the file's code for a data type.
_NUMBERS = {1: "b", 2: "B", 3: "h", 4: "H", 5: "i", 6: "I", 7: "f", 9: "d", 12: "q", 13: "Q"}
_ENCODINGS = {2: "latin-1", 4: "utf-16-le", 16: "utf-8", 17: "utf-16-le"}
_MAX_BYTES = 64 << 20


def read_structs(file: bytes, variable: str, fields: tuple[str, ...]) -> list[tuple[str | float, ...]]:
    """Return the `fields` of each struct in `variable`. Each has to be a text or a single number."""
    if not file[:_HEADER_BYTES].endswith(_LITTLE_ENDIAN_LEVEL_5):
        raise ValueError("not a MATLAB level 5 file")
    for kind, content in _elements(file[_HEADER_BYTES:]):
        if kind == _COMPRESSED:
            inflater = zlib.decompressobj()
            _, content = next(_elements(inflater.decompress(content, _MAX_BYTES)))
            if not inflater.eof:  # only at the end is the checksum compared
                raise ValueError("cut short")
        _flags, _shape, name, *rest = (part for _, part in _elements(content))
        if name.decode() == variable:
            width, padded_names, *values = rest
            names = [each.rstrip(b"\0").decode() for (each,) in struct.iter_unpack(f"{width[0]}s", padded_names)]
            columns = (map(_value, values[names.index(field) :: len(names)]) for field in fields)
            return list(zip(*columns, strict=True))
    raise ValueError(f"no variable {variable}")


def _elements(content: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(content):
        kind, length = struct.unpack_from("<II", content, offset)
        if kind >> 16:  # up to 4 bytes share 8 with their tag
            yield kind & 0xFFFF, content[offset + 4 : offset + 4 + (kind >> 16)]
            offset += 8
        else:
            yield kind, content[offset + 8 : offset + 8 + length]
            offset += 8 + length + (0 if kind == _COMPRESSED else -length % 8)


def _value(array: bytes) -> str | float:
    (_, flags), _shape, _name, (kind, content) = _elements(array)
    if flags[0] == _CHARACTER_ARRAY:
        return content.decode(_ENCODINGS[kind])
    return struct.unpack(f"<{_NUMBERS[kind]}", content)[0]


NAME = "ILSVRC2012_devkit_t12"
SYNSETS = "meta.mat"
GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
FIELDS = ("ILSVRC2012_ID", "WNID", "words", "num_children")


class Devkit(NamedTuple):
    classes: Classes
    labels: LabelList  # of the validation images


def is_devkit(name: str) -> bool:
    return name.startswith(NAME)


def read_beside(here: Listing) -> Devkit | None:
    for file in here.files:
        if is_devkit(file.name) and is_tar(file.name):
            return _parse(file.location, {member.path[-1]: member.content for member in members(file)})
    if data := here.below(NAME, "data"):
        return _parse(data.location, {file.name: file for file in data.files})
    return None


def _parse(location: str, files: dict[str, Content]) -> Devkit:
    try:
        synsets = read_structs(read_content(files[SYNSETS]), "synsets", FIELDS)
        leaves = [(int(number), str(wnid), str(words)) for number, wnid, words, children in synsets if children == 0]
        wnid_of = {number: wnid for number, wnid, _ in leaves}
        wnids = [wnid_of[int(word)] for word in read_content(files[GROUND_TRUTH]).split()]
        if len(wnids) != IMAGES["val"]:
            raise ValueError(f"{len(wnids):,} labels")
    except Exception as error:  # a damaged file can fail in many ways
        raise UserError(
            f"{location} lacks a sound data/{SYNSETS} or data/{GROUND_TRUTH} ({error}). Download the devkit again."
        ) from None
    titles = {wnid: words for _, wnid, words in leaves}
    rows = (Row(validation_name(number), wnid) for number, wnid in enumerate(wnids, 1))
    return Devkit(Classes(names=sorted(titles), titles=titles), LabelList({location: rows}))
