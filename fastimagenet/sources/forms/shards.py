"""Finding the numbered files that hold a set, and the split of each."""

import logging
import re
from collections.abc import Callable, Iterator

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.containers.base import File, Listing
from fastimagenet.sources.names import split_mentioned, split_named

_MOST_FOLDERS = 12  # more are classes, and not worth listing here
_DEPTH = 2
_NUMBERED = re.compile(r"(.*?)(\d+)(?:-of-(\d+)\b.*|\.[a-z.]+)")

log = logging.getLogger(__name__)


def find_shards(here: Listing, is_shard: Callable[[str], bool]) -> dict[str, list[File]]:
    """Shards by split, without the test split. Where none is named for a split, all are for training."""
    shards: dict[str | None, list[File]] = {}
    for split, file in _search(here, is_shard, _DEPTH):
        shards.setdefault(split, []).append(file)
    if list(shards) == [None]:
        return {"train": shards[None]}
    return {split: shards[split] for split in ("train", "val") if split in shards} | (
        {"unnamed": shards[None]} if None in shards else {}
    )


def check_shards(shards: dict[str, list[File]]) -> None:
    """Refuse several sets taken for one, and warn of gaps in the numbering."""
    if unnamed := shards.pop("unnamed", None):
        log.warning("Leaving out %s, named for neither training nor validation.", some_of(f.name for f in unnamed))
    for split, files in shards.items():
        if len(places := sorted({file.location.removesuffix(file.name) for file in files})) > 1:
            raise UserError(f"There are {split} shards in each of {some_of(places)}. Give one set's folder as SRC.")
        matches = [match for file in files if (match := _NUMBERED.fullmatch(file.name))]
        if len({match[1] for match in matches}) == 1:
            numbers, stated = {int(match[2]) for match in matches}, int(matches[0][3] or 0)
            first = int(stated in numbers) if stated else min(numbers)
            expected = range(first, first + stated if stated else max(numbers))
            if len(expected) < 1_000_000 and (missing := [number for number in expected if number not in numbers]):
                log.warning("The %s shards numbered %s are missing.", split, some_of(missing))


def _search(here: Listing, is_shard: Callable[[str], bool], depth: int) -> Iterator[tuple[str | None, File]]:
    found = [file for file in here.files if is_shard(file.name)]
    yield from ((split_named(here.name) or split_mentioned(file.name), file) for file in found)
    if depth and not found and len(here.folders) <= _MOST_FOLDERS:
        for folder in here.folders:
            yield from _search(folder.listing(), is_shard, depth - 1)
