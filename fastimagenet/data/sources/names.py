"""What the names of files and folders mean."""

import re
import unicodedata
from collections.abc import Collection

SPLIT_NAMES = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
TEST_NAMES = ("test", "testing")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".heic", ".heif", ".hif"),
    ".jxl",  # not decoded, but reported rather than left out unnoticed
)
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".json", ".mat")
SPLITS_BY_ID = "train_test_split.txt"
_FILLER = r"(?:[-_ \d]|list|images?|files?|split|set)*"
_SPLIT_LIST = re.compile(rf"{_FILLER}(trainval|{'|'.join([*SPLIT_NAMES, *TEST_NAMES])}){_FILLER}")
_WORD = re.compile(r"[A-Za-z]+")
_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def is_litter(name: str) -> bool:
    """Return whether this is a hidden or system file or folder, which is no part of the image set."""
    return name.startswith(".") or name in _LITTER


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def tar_stem(name: str) -> str:
    return next(name[: -len(suffix)] for suffix in TAR_SUFFIXES if name.lower().endswith(suffix))


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def split_named(folder: str) -> str | None:
    """The split that a folder is named for: train, val or test."""
    return "test" if folder.lower() in TEST_NAMES else SPLIT_NAMES.get(folder.lower())


def split_mentioned(file: str) -> str | None:
    """The last split among the words of an archive's name. An image's own name never decides its split."""
    return next(filter(None, map(split_named, reversed(_WORD.findall(file)))), None)


def splits_of_folders(names: Collection[str]) -> dict[str, str]:
    """Find the folders that are splits: those named for one, or else pairs such as `seg_train` and `seg_test`."""
    plain = {name: split for name in names if (split := split_named(name))}
    if set(plain.values()) - {"test"}:
        return plain
    alike: dict[str, dict[str, str]] = {}
    for name in names:
        if split := split_mentioned(name):
            rest = _WORD.sub(lambda word: "" if split_named(word[0]) else word[0], name)
            alike.setdefault(rest.lower(), {})[name] = split
    twins = (group for group in alike.values() if "train" in group.values() and len(set(group.values())) > 1)
    return plain | {name: split for group in twins for name, split in group.items()}


def sole_split_mentioned(name: str) -> str | None:
    splits = set(map(split_named, _WORD.findall(name))) - {None}
    return splits.pop() if len(splits) == 1 else None


def split_of_list(name: str) -> str | None:
    """Return the split of a list whose name says nothing else, such as `test.txt`, `val1.txt` or `TrainImages.txt`."""
    match = _SPLIT_LIST.fullmatch(name.lower().rpartition(".")[0]) if name.lower().endswith(LIST_SUFFIXES) else None
    return (split_named(match[1]) or "train") if match else None


def lists_held_out_images(name: str) -> bool:
    return name.lower() == SPLITS_BY_ID or split_of_list(name) in ("val", "test")


def split_of_whole(name: str) -> str:
    """Return the split of a folder or archive with no splits inside: validation only if that is what it is named."""
    return "val" if sole_split_mentioned(name) == "val" else "train"


def only_wraps(folder: str, split: str) -> bool:
    """Return whether a split's only folder is an extra level, as in `train/train/` or `val/images/`."""
    return split_mentioned(folder) == split or folder.lower() in ("images", "data")


def path_parts(path: str) -> list[str]:
    """The parts of a path in an archive or a list. They only ever name an image: nothing is written there."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]


def composed(name: str) -> str:
    """Return `name` with each accent joined to its letter, since macOS stores them apart."""
    return unicodedata.normalize("NFC", name)
