"""A store's groups of copies, as figures and as a page of pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.duplicates import Copy, Group, count_leaked, size_to_compare
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import one_line
from fastimagenet.reports.galleries import PAGE_BYTES, PICTURE_SIDE, as_json, thumbnail, within, write_gallery

PAGE_START = "<!doctype html><!-- fastimagenet prep duplicates -->"
LIST_BYTES = 4_000_000  # for the groups without their pictures
LISTED_COPIES = 200  # of one group
PICTURED_COPIES = 6  # the page shows as many of a group at first
FIRST_GROUPS = 120
MAX_LARGE_PICTURES = 1200  # with more than these, all are half as large


def figures_of(store: Store, groups: Sequence[Group]) -> list[tuple[str, str]]:
    splits = store.manifest.splits
    copies = sum(len(group.copies) for group in groups)
    figures = [
        ("groups of copies", f"{len(groups):,}"),
        ("images in them", f"{copies:,} of {sum(split.images for split in splits.values()):,}"),
        ("groups with different classes", f"{sum(group.crosses_classes for group in groups):,}"),
    ]
    if len(splits) > 1:
        leaked = f"{count_leaked(groups):,} of {splits['val'].images:,}"
        figures.append(("validation images with a copy in training", leaked))
    return figures


def write_duplicates_page(store: Store, groups: Sequence[Group], path: Path) -> None:
    """The page has as many of the first `groups` as fit, and pictures for as many of those as fit."""
    number_of: dict[int, int] = {}  # equal files share a picture

    def described(group: Group) -> dict[str, Any]:
        copies = [
            [one_line(copy.name), copy.split, copy.labels, number_of.setdefault(copy.key, len(number_of))]
            for copy in group.examples(LISTED_COPIES)
        ]
        kinds = ["splits"] * group.crosses_splits + ["classes"] * group.crosses_classes
        return {"kinds": [*kinds, "exact" if group.is_exact else "near"], "size": len(group.copies), "copies": copies}

    titles = store.manifest.titles
    data: dict[str, Any] = {
        "classes": [one_line(f"{titles[name]} ({name})" if name in titles else name) for name in store.classes],
        "groups": [each for _, each in within(LIST_BYTES, enumerate(map(described, groups)))],
        "first": PICTURED_COPIES,
    }
    listed = groups[: len(data["groups"])]
    wanted: dict[int, Copy] = {}
    # The first groups are shown in full, and then as many as possible have a pair to compare.
    for some, count in ((listed[:FIRST_GROUPS], PICTURED_COPIES), (listed, 2), (listed, LISTED_COPIES)):
        for group in some:
            for copy in group.examples(LISTED_COPIES)[:count]:
                wanted.setdefault(number_of[copy.key], copy)
    side = PICTURE_SIDE if len(wanted) <= MAX_LARGE_PICTURES else PICTURE_SIDE // 2
    images = {split: StoredImages(store, split, size_to_compare(store, split)) for split in store.manifest.splits}
    drawn = ((number, thumbnail(images[copy.split], copy.position, side)) for number, copy in wanted.items())
    data["pictures"] = dict(within(PAGE_BYTES - len(as_json(data)), drawn))
    write_gallery(
        "duplicates_page.html",
        PAGE_START,
        data,
        path,
        title=one_line(f"Duplicates in {store.root}"),
        description="Exact copies are equal files. Near copies show the same picture, resized or encoded again.",
        figures=figures_of(store, groups),
        groups=len(groups),
        listed=len(listed),
        lacks_pictures=len(data["pictures"]) < len(wanted),
    )
