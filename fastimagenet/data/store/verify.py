"""Checking every byte of a store against its checksums."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fastimagenet.data.pixels.pages import check_items
from fastimagenet.data.store.format import CATALOG
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import UserError, some_of
from fastimagenet.utils.console import CountingProgress
from fastimagenet.utils.limits import available_cpus

CHUNK_IMAGES = 4096


def verify(store: Store) -> list[str]:
    """One message for each damaged file; none for a sound store."""
    problems = []
    splits = store.manifest.splits
    total = sum(split.images * len(split.columns) for split in splits.values())
    with ThreadPoolExecutor(available_cpus()) as pool, CountingProgress("checked", total) as progress:
        for split, info in splits.items():
            try:
                store.check_class_order(split)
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
    sound = np.zeros(len(column), bool)
    chunks = np.split(np.arange(len(column)), range(CHUNK_IMAGES, len(column), CHUNK_IMAGES))
    checks = [pool.submit(check_items, column.data, column.index, chunk, sound) for chunk in chunks]
    for chunk, check in zip(chunks, checks, strict=True):
        check.result()
        progress.advance(len(chunk))
    if len(damaged := np.flatnonzero(~sound)):
        names = "" if name == CATALOG else f", among them {some_of(store.describe(split, n) for n in damaged[:3])}"
        raise UserError(
            f"{column.path} is damaged: {len(damaged):,} of its images fail their checksums{names}. "
            + store.repair_advice(split, name)
        )
