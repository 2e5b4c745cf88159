"""What the names of files and folders mean."""

import re
import unicodedata

SPLIT_NAMES = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
TEST_NAMES = ("test", "testing")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".heic", ".heif", ".jxl"),  # not decoded, but reported rather than left out unnoticed
)
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def is_litter(name: str) -> bool:
    """Whether a system or a tool put this file or folder there, not the set's maker."""
    return name.startswith(".") or name in _LITTER


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def split_named(folder: str) -> str | None:
    """The split that a folder is named for: train, val or test."""
    return "test" if folder.lower() in TEST_NAMES else SPLIT_NAMES.get(folder.lower())


def split_mentioned(file: str) -> str | None:
    """The last split among the words of an archive's name. An image's own name never decides its split."""
    return next(filter(None, map(split_named, reversed(re.findall(r"[A-Za-z]+", file)))), None)


def path_parts(path: str) -> list[str]:
    """The parts of a path in an archive or a list. They only ever name an image: nothing is written there."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def composed(name: str) -> str:
    """`name` with its accents spelt one way; macOS spells them apart from their letters."""
    return unicodedata.normalize("NFC", name)
