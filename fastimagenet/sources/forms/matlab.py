"""Reading a struct array from a MATLAB level 5 file, which is all that the devkit's meta.mat needs."""

import struct
import zlib
from collections.abc import Iterator

_HEADER_BYTES, _LITTLE_ENDIAN_LEVEL_5 = 128, b"\x00\x01IM"
_COMPRESSED, _CHARACTER_ARRAY = 15, 4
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
