"""Which label each class gets."""

from collections import Counter
from pathlib import Path

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.base import Survey

MAX_CLASS_FILE_BYTES = 16 << 20


def read_class_list(path: Path) -> list[str]:
    """Class names in label order: the first word of each line."""
    if path.stat().st_size > MAX_CLASS_FILE_BYTES:
        raise UserError(f"{path} is over 16 MiB, too large for a class list. Give a text file with one class a line.")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    names = [line.split()[0] for line in lines if line.strip()]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{path} lists {some_of(repeated)} more than once. Start each line with a different class.")
    return names


def label_order(survey: Survey, listed: list[str] | None) -> list[str]:
    """The listed classes, which must cover the source's; without a list, the source's classes, sorted."""
    found = {split: set(counts) for split, counts in survey.counts.items()}
    everywhere = set[str]().union(*found.values())
    if listed is not None and (unlisted := everywhere - set(listed)):
        raise UserError(
            f"The class list lacks {some_of(sorted(unlisted))}. Give --classes a file in which each class "
            "is the first word of a line."
        )
    for split, names in found.items():
        # With a list, validation may leave classes out; a class that is never trained is a mistake either way.
        if (lacking := everywhere - names) and (listed is None or split == "train"):
            raise UserError(
                f"The training and validation classes differ: {split} has no {some_of(sorted(lacking))}. "
                "Make the class folders match"
                + ("." if split == "train" else ", or list all classes with --classes FILE to accept the gap.")
            )
    return sorted(everywhere) if listed is None else listed
