"""Users' words as parts of file names."""

import re

_MAX_BYTES = 56  # four of them fit in a name of 255


def slug(text: str, keep: str = "") -> str:
    """Letters, digits and the characters of `keep`, with hyphens for the rest. It cannot name another folder."""
    words = "".join(each if each.isalnum() or each in keep else "-" for each in text)
    return re.sub("-+", "-", words).encode()[:_MAX_BYTES].decode(errors="ignore").strip("-.")
