"""The packed copy of an unpacked DATA: where it lies, and making it once."""

import hashlib
import logging
import os
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

import filelock

from fastimagenet.errors import UserError
from fastimagenet.files import cache_folder
from fastimagenet.runs.locate import absolute, find_store
from fastimagenet.sources import open_source
from fastimagenet.storage.s3 import S3Prefix, is_s3
from fastimagenet.store.format import JOURNAL_NAME, MANIFEST_NAME, Manifest, Size, read_document, sorted_sizes
from fastimagenet.store.pack import pack

Sizes = Mapping[str, Collection[Size]]  # by split

# Not the store's own lock, which turns a second writer away where this one makes it wait.
QUEUE_NAME = ".packing"

log = logging.getLogger(__name__)


def is_store(data: str) -> bool:
    if is_s3(data):
        return S3Prefix(data).read(MANIFEST_NAME) is not None
    return any(Path(data, name).is_file() for name in (MANIFEST_NAME, JOURNAL_NAME))


def require_sizes(data: str, sizes: Sizes) -> None:
    store = find_store(data)
    for split, wanted in sizes.items():
        for size in sorted_sizes(wanted):
            store.size_at_least(split, size, _prep_options(sizes))


def place_of_copy(data: str, sizes: Sizes) -> Path:
    """Beside DATA, as the resized sets of 2018 were, or in the scratch folder if that cannot be written."""
    if is_s3(data):
        return S3Prefix(data).local_folder("packed")
    beside = Path(f"{os.path.abspath(data)}-packed")
    scratch = Path(os.environ.get("FASTIMAGENET_SCRATCH") or cache_folder()) / "packed"
    elsewhere = scratch / hashlib.sha256(os.fsencode(absolute(data))).hexdigest()[:16]
    if beside.exists():
        return beside if os.access(beside, os.W_OK) or _holds(beside, sizes) else elsewhere
    return beside if os.access(beside.parent, os.W_OK) and not elsewhere.exists() else elsewhere


def pack_once(data: str, root: Path, sizes: Sizes) -> None:
    """Of the processes that share `root`, on any machine, one packs and the others wait for it."""
    if _is_current(root, data, sizes):
        log.info("Reading the packed copy of %s in %s.", data, root)
        return
    source = open_source(data, store=root)
    command = f"fastimagenet prep resize-imagenet {shlex.join([data, str(root)])} {_prep_options(sizes)}"
    # A store that prep has made may hold validation images out of the training ones.
    if not (root / MANIFEST_NAME).exists() and (lacking := sorted(sizes.keys() - source.survey().keys())):
        holding_out = f", or hold some out with:\n  {command} --val-fraction 0.1" if lacking == ["val"] else "."
        raise UserError(f"{data} has no {lacking[0]} images. Give it train/ and validation/ folders{holding_out}")
    log.info("Packing %s into %s, for this run and later ones. --packed DIR chooses another place.", data, root)
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / QUEUE_NAME):
        try:
            if not _is_current(root, data, sizes):
                pack(source, root, sizes)
        except UserError as error:
            raise UserError(
                f"{error}\n--packed DIR chooses another folder. To give options of prep, first run:\n  {command}"
            ) from None


def _holds(root: Path, sizes: Sizes) -> bool:
    manifest = read_document(root / MANIFEST_NAME, Manifest)
    return manifest is not None and all(
        split in manifest.splits and set(wanted) <= set(manifest.splits[split].sizes) for split, wanted in sizes.items()
    )


def _is_current(root: Path, data: str, sizes: Sizes) -> bool:
    """Whether packing, which lists every image to compare it with the copy, can be spared."""
    manifest = read_document(root / MANIFEST_NAME, Manifest)
    if manifest is None or not _holds(root, sizes):
        return False
    packed_at = (root / MANIFEST_NAME).stat().st_mtime
    if absolute(manifest.source) == absolute(data) and (is_s3(data) or _last_change(Path(data), root) <= packed_at):
        return True
    if read_only := not os.access(root, os.W_OK):
        log.warning("%s may differ from %s, and is read-only, so it is used without being compared.", root, data)
    return read_only


def _last_change(data: Path, root: Path) -> float:
    """Adding or removing an image touches its class's folder, and those are few."""
    splits = [each for each in data.glob("*/") if each.resolve() != root.resolve()]
    folders = [*splits, *(each for split in splits for each in split.glob("*/"))]
    return max(each.stat().st_mtime for each in folders or [data])


def _prep_options(sizes: Sizes) -> str:
    both = set(sizes.get("train", ()))
    listed = {"--sizes": both, "--val-sizes": set(sizes["val"]) - both}
    return " ".join(f"{flag} {','.join(map(str, sorted_sizes(each)))}" for flag, each in listed.items() if each)
