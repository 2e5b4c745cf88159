"""The error that users can act on, and help with wording it."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A problem with input or environment. Its text gives the cause, then the remedy; no traceback is shown."""


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """A list short enough for a message: `a, b, c and 12 more`."""
    names = list(names)
    shown = ", ".join(map(str, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""
