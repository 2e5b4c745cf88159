"""Copying the sizes that a run reads from a store on S3 to this machine's disk."""

import logging
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import filelock
import numpy as np

from fastimagenet.data.store.format import (
    CATALOG,
    INDEX_RECORD,
    LABELS_NAME,
    MANIFEST_NAME,
    Manifest,
    Size,
    parse_document,
    read_document,
    write_document,
)
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import UserError
from fastimagenet.storage import scratch_folder
from fastimagenet.storage.s3 import CONNECTIONS, S3Prefix
from fastimagenet.utils.console import CountingProgress
from fastimagenet.utils.files import LOCK_NAME, PARTIAL_SUFFIX, check_free_space, write_atomically

PART_BYTES = 16 << 20

log = logging.getLogger(__name__)


class StagedStore(Store):
    def repair_advice(self, split: str, size: Size | str) -> str:
        return "That is this machine's copy of a file on S3. Delete it, and run the same command again."


def describe_store(url: str) -> Store:
    """The store on S3, for asking what it holds. Its images cannot be read through this."""
    content = S3Prefix.at(url).read(MANIFEST_NAME)
    if content is None:
        raise UserError(f"{url} has no {MANIFEST_NAME}. Copy a packed store there, with: aws s3 sync DATA {url}")
    return Store(url, parse_document(content, f"{url}/{MANIFEST_NAME}", Manifest))


def bytes_to_stage(manifest: Manifest, sizes: Mapping[str, Collection[Size]]) -> int:
    return sum(manifest.splits[split].columns[name].data_bytes for split, name in _columns(sizes))


def stage(url: str, manifest: Manifest, sizes: Mapping[str, Collection[Size]]) -> Path:
    """Copy `sizes`, by split, to this machine and return the folder. One process fetches, and the others wait."""
    remote = S3Prefix.at(url)
    # By fingerprint too, so that another data set at the same address is never mixed with this one.
    root = scratch_folder("stores", remote) / Store(url, manifest).fingerprint
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / LOCK_NAME):
        local = _still_valid(manifest, root)
        lacking = [(split, name) for split, name in _columns(sizes) if name not in local.splits[split].columns]
        if lacking:
            log.info("Staging %s from %s to %s.", ", ".join("/".join(each) for each in lacking), url, root)
            write_document(root / MANIFEST_NAME, local)
            needed = sum(manifest.splits[split].columns[name].data_bytes for split, name in lacking)
            fetched = sum(512 * each.stat().st_blocks for each in root.glob(f"*/*{PARTIAL_SUFFIX}"))
            check_free_space(root, needed - fetched, "Free some space, or set FASTIMAGENET_SCRATCH to a larger disk.")
        for split, name in lacking:
            info = manifest.splits[split]
            (root / split).mkdir(exist_ok=True)
            if name == CATALOG:
                _fetch_whole(remote, root, f"{split}/{LABELS_NAME}", info.labels_crc)
            index = _fetch_whole(remote, root, f"{split}/{name}.index", info.columns[name].index_crc)
            _fetch_data(remote, root, f"{split}/{name}.data", np.frombuffer(index, INDEX_RECORD))
            local.splits[split].columns[name] = info.columns[name]
            write_document(root / MANIFEST_NAME, local)
    return root


def _columns(sizes: Mapping[str, Collection[Size]]) -> list[tuple[str, str]]:
    return [(split, name) for split, each in sizes.items() for name in (CATALOG, *sorted(map(str, set(each))))]


def _still_valid(manifest: Manifest, root: Path) -> Manifest:
    """`manifest`, with only the columns that are already here. Damaged ones are fetched again."""
    local = manifest.model_copy(deep=True)
    try:
        staged = read_document(root / MANIFEST_NAME, Manifest)
    except UserError:
        staged = None
    for split, info in local.splits.items():
        here = staged.splits[split].columns if staged else {}
        info.columns = {
            name: column
            for name, column in info.columns.items()
            if here.get(name) == column and _opens(Store(root, manifest), split, name)
        }
    return local


def _opens(store: Store, split: str, name: str) -> bool:
    try:
        store.column(split, name)
        store.class_sets(split)
    except UserError:
        return False
    return True


def _fetch_whole(remote: S3Prefix, root: Path, name: str, crc: int) -> bytes:
    content = remote.read(name)
    if content is None or zlib.crc32(content) != crc:
        raise _damaged(remote, name)
    write_atomically(root / name, content)
    return content


def _fetch_data(remote: S3Prefix, root: Path, name: str, index: np.ndarray) -> None:
    """Fetch a data file in parts of whole images. Their checksums show which parts an earlier attempt finished."""
    unfinished = root / (name + PARTIAL_SUFFIX)
    file = os.open(unfinished, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        with ThreadPoolExecutor(CONNECTIONS) as pool, CountingProgress(f"staged {name}:", len(index)) as progress:
            for count in pool.map(partial(_fetch_part, remote, name, file), _parts(index)):
                progress.advance(count)
        os.ftruncate(file, int(index[-1]["offset"]) + int(index[-1]["length"]))
        os.fsync(file)
    finally:
        os.close(file)
    unfinished.replace(root / name)


def _parts(index: np.ndarray) -> Iterator[np.ndarray]:
    yield from np.split(index, 1 + np.flatnonzero(np.diff(index["offset"] // PART_BYTES)))


def _fetch_part(remote: S3Prefix, name: str, file: int, records: np.ndarray) -> int:
    start = int(records[0]["offset"])
    stop = int(records[-1]["offset"]) + int(records[-1]["length"])

    def is_whole(content: bytes) -> bool:
        view = memoryview(content)
        images = records[["offset", "length", "crc"]].tolist()
        return all(zlib.crc32(view[offset - start :][:length]) == crc for offset, length, crc in images)

    if not is_whole(os.pread(file, stop - start, start)):
        content = remote.read_part(name, start, stop)
        if not is_whole(content):
            raise _damaged(remote, name)
        written = 0
        while written < len(content):  # a full disk first cuts a write short, and fails only the next
            written += os.pwrite(file, content[written:], start + written)
    return len(records)


def _damaged(remote: S3Prefix, name: str) -> UserError:
    return UserError(f"{remote.address}/{name} is missing or fails its checksum. Upload it again from a sound store.")
