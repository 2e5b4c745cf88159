"""Checking every byte of a store against its checksums."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastimagenet.cpus import available_cpus
from fastimagenet.errors import UserError, some_of
from fastimagenet.progress import CountingProgress
from fastimagenet.store.format import CATALOG
from fastimagenet.store.reader import Column, Store

CHUNK_IMAGES = 4096


def verify(store: Store) -> list[str]:
    """One message for each damaged file; none for a sound store."""
    problems = []
    splits = store.manifest.splits
    total = sum(split.images * len(split.columns) for split in splits.values())
    with ThreadPoolExecutor(available_cpus()) as pool, CountingProgress("checked", total) as progress:
        for split, info in splits.items():
            try:
                store.labels(split)
            except UserError as error:
                problems.append(str(error))
            for name in info.columns:
                try:
                    _check_column(store, split, name, pool, progress)
                except UserError as error:
                    problems.append(str(error))
    return list(dict.fromkeys(problems))


def _check_column(store: Store, split: str, name: str, pool: ThreadPoolExecutor, progress: CountingProgress) -> None:
    column = store.column(split, name)
    chunks = [range(len(column))[start : start + CHUNK_IMAGES] for start in range(0, len(column), CHUNK_IMAGES)]
    damaged: list[int] = []
    for chunk, found in zip(chunks, pool.map(partial(_damaged_among, column), chunks), strict=True):
        damaged += found
        progress.advance(len(chunk))
    if damaged:
        names = (store.name_of(split, position) if name != CATALOG else position for position in damaged[:3])
        raise UserError(
            f"{column.path} is damaged: {len(damaged):,} of its images fail their checksums, "
            f"among them {some_of(names)}. {store.repair_advice(split, name)}"
        )


def _damaged_among(column: Column, positions: range) -> list[int]:
    records = column.index[positions.start : positions.stop].tolist()
    return [
        position
        for position, (offset, length, _, _, crc) in zip(positions, records, strict=True)
        if zlib.crc32(column.data.data[offset : offset + length]) != crc
    ]
