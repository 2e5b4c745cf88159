"""JSON objects that carry a checksum of their own content, so that damage cannot pass for another value."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

KEY = "checksum"
HOW_TO_KEEP_AN_EDIT = f'If you edited it on purpose, delete its "{KEY}" line.'


class WrongChecksumError(ValueError):
    pass


def checksum_of(content: object) -> str:
    """The CRC-32 of `content` as compact JSON with sorted keys. A file's spacing and line ends do not change it."""
    as_read = json.loads(json.dumps(content))  # keys that are numbers come back as text, and sort otherwise
    return f"{zlib.crc32(json.dumps(as_read, sort_keys=True, separators=(',', ':')).encode()):08x}"


def with_checksum(content: Mapping[str, Any]) -> dict[str, Any]:
    """It comes first, so that deleting its line leaves valid JSON."""
    return {KEY: checksum_of(content), **content}


def checked(content: object, key: str = KEY) -> dict[str, Any]:
    """Return a parsed JSON object without its checksum, or raise a ValueError. Files of earlier versions have none."""
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    rest = {name: value for name, value in content.items() if name != key}
    if key in content and content[key] != checksum_of(rest):
        raise WrongChecksumError("its checksum is wrong")
    return rest


def load_checked(text: bytes | str) -> dict[str, Any]:
    return checked(json.loads(text))
