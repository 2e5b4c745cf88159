"""The error that users can act on, and help with wording it."""

import difflib
import errno
import importlib
import re
import shlex
import sys
import traceback
from collections.abc import Iterable
from typing import Any

# A user may hand us an object of theirs, such as a Sequential, but their files are still not the user's.
_LIBRARIES = ("torch", "torchvision", "timm")
# What is spelt out wherever a name is shown. Spaces, joiners and direction marks are parts of ordinary names.
_UNSHOWN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029"  # controls and line breaks, except tab and newline
    r"\u202a-\u202e\u2066-\u206f"  # these reorder or reshape the text after them
    r"\ud800-\udfff\ufeff\ufff9-\ufffb\ufffe\uffff]"  # bytes that were not UTF-8, and codes that are not text
)
user_files: set[str] = set()  # the files of the user's code that have been loaded


class UserError(Exception):
    """A problem with input or environment. Its text gives the cause, then the remedy; no traceback is shown."""

    status = 1  # of the process


class TransientError(UserError):
    """A connection failed. A launcher tries again, where another error would end the run."""


class LostPeerError(UserError):
    """Another machine or the link to it failed. Starting again may work."""

    status = 70


class RestartError(UserError):
    """This process cannot go on, but a new one can, and will find a note that says what to avoid."""

    status = 71


class StoppedError(UserError):
    """The run was asked to stop, and did."""

    status = 75

    def __init__(self, message: str = "") -> None:
        super().__init__(message or "Stopped on request. The same command resumes the run.")


class DivergedError(UserError):
    """A run's numbers are no longer finite. The same recipe and seed would do that again."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, without its full stop."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def root_cause(error: BaseException) -> str:
    """Return the first line of the earliest error in a chain. The later ones often come from cleaning up."""
    return root_cause(error.__context__) if error.__context__ else first_line(error)


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """A list short enough for a message: `a, b, c and 12 more`."""
    names = list(names)
    shown = ", ".join(map(str, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known word, or "" if none is within a slip of the fingers."""
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a name cannot command a terminal or pose as another."""
    return _UNSHOWN.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """`text` for a cell of a table."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def csv_text(text: str) -> str:
    """`text` for a cell of a CSV file, where a spreadsheet must not take it for a formula."""
    text = one_line(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


_DISK_FULL = "Free some space and run the same command again; finished work is kept."
_REMEDIES = {errno.ENOSPC: _DISK_FULL, errno.EDQUOT: _DISK_FULL, errno.EFBIG: _DISK_FULL}


def raised_by_user(error: BaseException) -> bool:
    """Whether `error` came through the user's code, so that its traceback tells them more than our advice would."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename in user_files)
    return any(frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES for frame in frames)


def explain(error: Exception) -> str | None:
    """The message to show for an error that the user can mend, or None for a bug."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno and not raised_by_user(error):
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}. {_REMEDIES.get(error.errno, 'Check the path and its permissions.')}"
    return None


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        # This environment's pip, which takes the extra's contents from the installed package, and not from an index.
        install = shlex.join([sys.executable, "-m", "pip", "install", f"fastimagenet[{extra}]"])
        raise UserError(f"Using {purpose} needs {module.partition('.')[0]}. Install it with: {install}") from None
