"""Making a user's text safe to put in a file name."""

import re

_MAX_BYTES = 56  # four of them fit in a name of 255


def slug(text: str, keep: str = "") -> str:
    """Shorten `text`, and replace all but letters, digits and the characters of `keep` with hyphens."""
    words = "".join(each if each.isalnum() or each in keep else "-" for each in text)
    return re.sub("-+", "-", words).encode()[:_MAX_BYTES].decode(errors="ignore").strip("-.")
