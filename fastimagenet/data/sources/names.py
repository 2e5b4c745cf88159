"""What the names of files, folders and classes mean."""

import re
from collections.abc import Collection, Sequence

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".heic", ".heif", ".hif"),
    ".jxl",  # not decoded, but reported rather than left out unnoticed
)
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".json", ".mat")
ONE_HOT_FILE = "_classes.csv"  # Roboflow's
SIDECARS = ("metadata.csv", "metadata.jsonl", ONE_HOT_FILE)  # label lists that lie beside their images
TINY_ANNOTATIONS = "val_annotations.txt"
SPLITS_BY_ID = "train_test_split.txt"
_FILLER = r"(?:[-_ \d]|list|images?|files?|split|set)*"
_SPLIT_LIST = re.compile(rf"{_FILLER}(trainval|{'|'.join(SPLIT_WORDS)}){_FILLER}")
_FLOAT = re.compile(r"-?\d{1,15}\.0+|-?\d{1,15}(\.\d+)?[eE]\+\d\d")
_WORD = re.compile(r"[A-Za-z]+")
_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def is_litter(name: str) -> bool:
    """Return whether this is a hidden or system file or folder, which is no part of the image set."""
    return name.startswith(".") or name in _LITTER


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_tar(name: str) -> bool:
    return name.lower().endswith(_TAR_SUFFIXES)


def tar_stem(name: str) -> str:
    return next(name[: -len(suffix)] for suffix in _TAR_SUFFIXES if name.lower().endswith(suffix))


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def split_named(folder: str) -> str | None:
    """The split that a folder is named for: train, val or test."""
    return SPLIT_WORDS.get(folder.lower())


def split_mentioned(file: str) -> str | None:
    """The last split among the words of an archive's name. An image's own name never decides its split."""
    return next(filter(None, map(split_named, reversed(_WORD.findall(file)))), None)


def splits_of_folders(names: Collection[str]) -> dict[str, str]:
    """Find the folders that are splits: those named for one, or else pairs such as `seg_train` and `seg_test`."""
    named = {name: split for name in names if (split := split_named(name))}
    if set(named.values()) - {"test"}:
        return named
    alike: dict[str, dict[str, str]] = {}
    for name in names:
        if split := split_mentioned(name):
            rest = _WORD.sub(lambda word: "" if split_named(word[0]) else word[0], name)
            alike.setdefault(rest.lower(), {})[name] = split
    pairs = (group for group in alike.values() if "train" in group.values() and len(set(group.values())) > 1)
    return named | {name: split for group in pairs for name, split in group.items()}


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


def is_under_letter(folders: Sequence[str]) -> bool:
    """Return whether a path starts as `a/airfield` does, which is how Places365 and SUN397 keep their classes."""
    return bool(re.match(r"([a-z])/\1[a-z]", "/".join(folders)))


def plain(text: str) -> str:
    """Return `text` in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", text.casefold())


def whole_number(cell: str) -> str:
    """Return 2.0 and 2.0E+00, as spreadsheets and numpy write numbers, as 2, and any other cell as it is."""
    return str(int(float(cell))) if _FLOAT.fullmatch(cell) and float(cell).is_integer() else cell


def path_parts(path: str) -> list[str]:
    """The parts of a path in an archive or a list. They only ever name an image: nothing is written there."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]
