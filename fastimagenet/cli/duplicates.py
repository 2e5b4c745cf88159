"""`fastimagenet prep duplicates`"""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastimagenet.cli.arguments import Data
from fastimagenet.cli.output import Json, print_json, print_table
from fastimagenet.utils.files import checked_file

if TYPE_CHECKING:
    from fastimagenet.data.store.duplicates import Group
    from fastimagenet.data.store.reader import Store

LISTED_GROUPS = 10
LISTED_COPIES = 4

log = logging.getLogger(__name__)


def duplicates(
    data: Data,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write a page that shows the groups.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Threads.  [default: one a core]")] = None,
    as_json: Json = False,
) -> None:
    """Find equal pictures, and resized or re-encoded ones.

    It looks within and across the splits and classes, and changes nothing. To check a folder of pictures, pack it
    first: --sizes 128 is enough.

    Example: fastimagenet prep duplicates /data/packed --html duplicates.html
    """
    from fastimagenet.data.store.reader import Store

    store = Store(data)
    from fastimagenet.data.store.duplicates import find_duplicates
    from fastimagenet.reports.duplicates import PAGE_START, figures_of, write_duplicates_page
    from fastimagenet.utils.limits import available_cpus

    page = None if html is None else checked_file("--html", html, replaces=PAGE_START)
    groups = find_duplicates(store, workers or available_cpus())
    if as_json:
        print_json([_group_as_json(store, group) for group in groups])
    else:
        _print_first(store, groups)
        for name, value in figures_of(store, groups):
            print(f"{name.capitalize()}: {value}")
    if page:
        write_duplicates_page(store, groups, page)
        log.info("Wrote %s.", html)


def _group_as_json(store: "Store", group: "Group") -> dict[str, Any]:
    classes = [[store.classes[label] for label in copy.labels] for copy in group.copies]
    return {
        "files": [copy.name for copy in group.copies],
        "splits": [copy.split for copy in group.copies],
        "classes": classes if store.multi_label else [name for (name,) in classes],
        "exact": group.is_exact,
    }


def _print_first(store: "Store", groups: Sequence["Group"]) -> None:
    if not groups:
        return
    rows = []
    for number, group in enumerate(groups[:LISTED_GROUPS], 1):
        heading = [str(number), "exact" if group.is_exact else "near"]
        for copy in group.examples(LISTED_COPIES):
            rows.append([*heading, copy.split, ", ".join(store.classes[label] for label in copy.labels), copy.name])
            heading = ["", ""]
        if len(group.copies) > LISTED_COPIES:
            rows.append(["", "", "", "", f"and {len(group.copies) - LISTED_COPIES:,} more"])
    print_table(("group", "copies", "split", "class", "file"), rows, left=(1, 2, 3, 4))
    if len(groups) > LISTED_GROUPS:
        print(f"These are the first {LISTED_GROUPS} groups. --json lists them all, and --html FILE shows the pictures.")
    print()
