"""One pass over a source. Whenever it is killed, the journal tells the next pass what is safely on disk."""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
from rich.filesize import decimal

from fastimagenet.data.sources.base import Source, Survey
from fastimagenet.data.sources.classes import LabelOrder
from fastimagenet.data.store.forecast import SAFETY_FACTOR, cost_of_an_image
from fastimagenet.data.store.format import (
    CATALOG,
    JOURNAL_NAME,
    MANIFEST_NAME,
    THUMBNAILS,
    CatalogEntry,
    Codec,
    Journal,
    Manifest,
    Size,
    column_paths,
    write_document,
)
from fastimagenet.data.store.image_keys import catalog_numbers, keys_from
from fastimagenet.data.store.likeness import groups_for_splits
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.split_writer import SplitWriter, different_source
from fastimagenet.data.store.thumbnails import THUMBNAIL, compile_kernels
from fastimagenet.data.store.white_level import UnmeasuredError
from fastimagenet.data.store.workers import Rendered, Task, Unreadable, Workers, render
from fastimagenet.errors import UserError, some_of
from fastimagenet.utils.console import CountingProgress, Progress
from fastimagenet.utils.files import HeldFolder, check_free_space

COMMIT_SECONDS = 3.0

log = logging.getLogger(__name__)


class PackJob:
    def __init__(
        self,
        folder: HeldFolder,
        source: Source,
        manifest: Manifest,
        journal: Journal,
        codecs: dict[str, dict[Size, Codec]],
        skip_bad: int,
        files: ExitStack,
    ) -> None:
        self._folder = folder
        self._root = root = folder.path
        self._source = source
        self._manifest = manifest
        self._codecs = codecs
        self._skip_bad = skip_bad
        self.classes_found: dict[str, set[str]] = {}
        self._finds_white_level = journal.finds_white_level
        # For a recipe's holdout. --val-fraction has already looked for them in the source.
        is_new = "train" in codecs and "train" not in manifest.splits and manifest.reading.split_by == "content"
        self._finds_copies = is_new and not manifest.reading.val_fraction
        self._drop_abandoned(journal)
        self._unlist_damaged()
        # The journal marks the folder as ours before any other file appears in it.
        write_document(root / JOURNAL_NAME, journal)
        self._writers = {
            split: SplitWriter(
                root / split, manifest.splits.get(split), sizes, self._has_thumbnails(split), journal, files
            )
            for split, sizes in codecs.items()
        }
        self._commit()

    def run(self, survey: Survey, workers: int, measured: bool) -> None:
        """Unless the set has been `measured`, this stops before the first new 16-bit picture."""
        reading = self._manifest.reading
        total, done = self._announce(survey)
        counted = all(split.exact for split in survey.values())
        progress = CountingProgress("packed", total, done) if counted else _GuessedProgress(total, done)
        if self._finds_copies:
            compile_kernels()
        try:
            with Workers(workers) as pool, progress:
                work = partial(
                    render, exif=reading.exif, appearance=reading.appearance, finds_copies=self._finds_copies
                )
                for task, result in pool.in_order(work, self._tasks()):
                    if isinstance(result, Unreadable):
                        self._skip(task, result)
                    elif result.traits.deep and task.expected_crc is None and not measured:
                        raise UnmeasuredError
                    else:
                        self._keep(task, result)
                    progress.advance(1)
                    if time.monotonic() - self._committed > COMMIT_SECONDS:
                        self._commit()
        except (UserError, UnmeasuredError):
            self._commit()
            raise
        self._commit()

    def finish(self, order: LabelOrder, workers: int) -> None:
        """Write the labels and the manifest. Labels come last, because a tar's classes are known only at its end."""
        self._require_unmoved()
        if not self._writers.keys() & self.classes_found.keys():
            raise no_size_asked(self._source)
        for split, writer in self._writers.items():
            if split in self.classes_found:
                self._manifest.splits[split] = writer.finish(order.label_of, self._manifest.reading)
            elif split in self._manifest.splits:
                self._delete_columns(split, set(writer.columns))
            else:  # a tar turned out not to have it
                shutil.rmtree(self._root / split)
        self._manifest.classes = order.classes
        if self._finds_copies and "train" in self._manifest.splits:
            self._manifest.near_copies = self._near_copies(workers)
            self._require_unmoved()
        write_document(self._root / MANIFEST_NAME, self._manifest)
        self._delete_columns("train", {THUMBNAILS})
        (self._root / JOURNAL_NAME).unlink()

    def _has_thumbnails(self, split: str) -> bool:
        return self._finds_copies and split == "train"

    def _near_copies(self, workers: int) -> list[str]:
        """The thumbnails are of the source's pictures, so the stored sizes and encodings do not change a holdout."""
        store = Store(self._root, self._manifest)
        nbytes, crc, digest = catalog_numbers(store, "train")
        thumbnails = np.memmap(column_paths(self._root / "train", THUMBNAILS)[0], THUMBNAIL, "r")
        classes = store.class_sets("train").pairs()
        return groups_for_splits(keys_from(nbytes, crc, digest).best, nbytes, thumbnails, classes, workers)

    def _keep(self, task: Task, result: Rendered) -> None:
        image = task.image
        if task.expected_crc not in (None, result.crc):
            raise different_source(self._root, f"{image.name} has changed")
        is_new = task.expected_crc is None
        entry = CatalogEntry(image.name, image.class_name, image.nbytes, result.crc) if is_new else None
        self._writers[image.split].append(entry, result)

    def _skip(self, task: Task, result: Unreadable) -> None:
        image = task.image
        reason = result.reason
        problem = f"Cannot read the image {image.name} in {image.archive or self._source.location}"
        if not result.may_skip:
            raise UserError(f"{problem}. {reason}")
        problem += f": {reason.rstrip('.')}."
        if task.expected_crc is not None:
            raise UserError(f"{problem} It is in the store already, so it cannot be skipped. Restore it.")
        skipped = sum(len(writer.skipped) for writer in self._writers.values())
        if skipped >= self._skip_bad:
            allow = f"a --skip-bad above {skipped}" if skipped else "--skip-bad N to leave out up to N such images"
            raise UserError(
                f"{problem} Replace or remove it and run the same command again, or give {allow}; "
                "finished work is kept."
            )
        log.warning("%s Skipping it.", problem)
        self._writers[image.split].skip(image, reason)

    def _announce(self, survey: Survey) -> tuple[int, int]:
        """Check that the work fits the disk. Returns how many images it covers, and how many of those are done."""
        total = done = estimate = 0
        for split, codecs in self._codecs.items():
            if codecs:
                written = {size: self._writers[split].columns[str(size)].images for size in codecs}
                left = {size: max(survey[split].images - count, 0) for size, count in written.items()}
                estimate += cost_of_an_image(survey[split].samples, codecs).bytes_for(left)
                estimate += self._has_thumbnails(split) * max(left.values()) * THUMBNAIL.itemsize
                total += survey[split].images
                done += min(written.values())
                sizes = some_of((size if size == "full" else f"{size} ({each})" for size, each in codecs.items()), 20)
                log.info("Packing %s%s at %s.", split, "" if survey[split].images else ", if any,", sizes)
        advice = "Free some space, choose another disk, or store fewer or smaller sizes."
        free = check_free_space(self._root, round(SAFETY_FACTOR * estimate), advice)
        if done:
            log.info("Continuing after the %s images that are done.", f"{done:,}")
        if any(self._codecs.values()):
            log.info("About %s to write; %s free.", decimal(estimate), decimal(free))
        else:
            log.info("The store already holds these sizes. Checking that the source is the same.")
        return total, done

    def _tasks(self) -> Iterator[Task]:
        for image in self._source.images():
            self.classes_found.setdefault(image.split, set()).update(image.class_names)
            if writer := self._writers.get(image.split):
                codecs, crc = writer.lacking(image)
                if writer.rewound:
                    # The journal must not vouch for positions that are about to hold other images.
                    writer.rewound = False
                    self._commit()
                if codecs:
                    yield Task(image, codecs, crc)
        for split in self._writers.keys() & self.classes_found.keys():
            self._writers[split].end_of_source()

    def _commit(self) -> None:
        self._require_unmoved()
        journal = Journal(reading=self._manifest.reading, finds_white_level=self._finds_white_level)
        for writer in self._writers.values():
            writer.commit(journal)
        write_document(self._root / JOURNAL_NAME, journal)
        self._committed = time.monotonic()

    def _require_unmoved(self) -> None:
        """The old name may be another store's by now."""
        if (now := self._folder.path) != self._root:
            raise UserError(f"The store was renamed during packing. Run the same command with {now} as DATA.")

    def _delete_columns(self, split: str, names: set[str]) -> None:
        for name in names:
            for path in column_paths(self._root / split, name):
                path.unlink(missing_ok=True)

    def _drop_abandoned(self, journal: Journal) -> None:
        """Delete half-made sizes that an earlier command asked for and this one does not."""
        for split, columns in journal.splits.items():
            finished = self._manifest.splits[split].columns if split in self._manifest.splits else {}
            needed = {CATALOG, *map(str, self._codecs[split])} if split in self._codecs else set()
            if self._has_thumbnails(split):
                needed.add(THUMBNAILS)
            for name in columns.keys() - needed - finished.keys():
                log.info("Dropping the half-made %s/%s, which is no longer asked for.", split, name)
                self._delete_columns(split, {name})

    def _unlist_damaged(self) -> None:
        """Take the sizes that are to be rebuilt out of the manifest, so that nobody reads them meanwhile."""
        damaged = [
            info.columns.pop(str(size))
            for split, info in self._manifest.splits.items()
            for size in self._codecs.get(split, ())
            if str(size) in info.columns
        ]
        if damaged:
            write_document(self._root / MANIFEST_NAME, self._manifest)


class _GuessedProgress(Progress):
    """Progress through archives, whose number of images is a guess from their first few."""

    def __init__(self, guess: int, done: int) -> None:
        super().__init__()
        self._guess = guess
        self._done_before = done
        self._new = 0
        self._started = time.monotonic()

    def advance(self, count: int) -> None:
        self._new += count
        done = self._done_before + self._new
        rate = self._new / (time.monotonic() - self._started)
        if done < self._guess:
            text = f"packed {done:,} of roughly {self._guess:,} images  {rate:,.0f}/s"
            self.show(text, done / self._guess, (self._guess - done) / rate)
        else:
            self.show(f"packed {done:,} images  {rate:,.0f}/s")


def no_size_asked(source: Source) -> UserError:
    return UserError(f"No size is asked for the split that {source.location} has. Give --sizes.")
