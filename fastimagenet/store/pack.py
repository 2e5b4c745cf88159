"""`prep resize-imagenet`: bring a store to hold the wanted sizes of a source, whatever state it is in now."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from rich.filesize import decimal

from fastimagenet.cpus import available_cpus
from fastimagenet.errors import UserError, some_of
from fastimagenet.files import is_unused, sole_writer
from fastimagenet.progress import CountingProgress
from fastimagenet.sources import Source, Survey
from fastimagenet.sources.classes import label_order
from fastimagenet.store.estimate import check_free_space, estimate_bytes
from fastimagenet.store.format import (
    CATALOG,
    JOURNAL_NAME,
    MANIFEST_NAME,
    CatalogEntry,
    Codec,
    Encoding,
    Journal,
    Manifest,
    Size,
    column_paths,
    read_document,
    sorted_sizes,
    write_document,
)
from fastimagenet.store.reader import Store
from fastimagenet.store.split_writer import SplitWriter, different_source
from fastimagenet.store.workers import Task, Unreadable, Workers

DEFAULT_SIZES: Mapping[str, Collection[Size]] = {"train": (128, 160, 224), "val": (128, 160, 224, "full")}
DEFAULT_QUALITY = 90
# Raw originals would take ten times the space. Only images that are not ordinary JPEGs are encoded at this quality.
FULL_CODEC = Codec(encoding="jpeg", quality=98)
COMMIT_SECONDS = 3.0

log = logging.getLogger(__name__)


def pack(
    source: Source,
    root: str | Path,
    sizes: Mapping[str, Collection[Size]] = DEFAULT_SIZES,
    *,
    classes: list[str] | None = None,
    encoding: Encoding | None = None,
    quality: int | None = None,
    workers: int | None = None,
) -> Store:
    """Make, continue, extend or repair the store at `root`. `sizes` are by split.

    `classes`, `encoding` and `quality` default to what the store already uses.
    """
    root = Path(root)
    if not (is_unused(root) or (root / MANIFEST_NAME).exists() or (root / JOURNAL_NAME).exists()):
        raise UserError(f"{root} holds other files and is not a store. Give a new or empty folder as DATA.")
    survey = source.survey()
    found = " and ".join(f"{survey.images(split):,} {split}" for split in survey.counts)
    log.info("Found %s: %s images.", source.form, found)
    if not root.exists():
        label_order(survey, classes)  # a source that is refused leaves no empty folder behind
    with sole_writer(root), ExitStack() as files:
        old = read_document(root / MANIFEST_NAME, Manifest)
        manifest = Manifest(
            source=source.location, classes=_classes(root, survey, classes, old), splits=old.splits if old else {}
        )
        journal = read_document(root / JOURNAL_NAME, Journal) or Journal()
        codec = _codec(manifest, journal, encoding, quality)
        insisted = encoding is not None or quality is not None
        codecs = {}
        for split in survey.counts:
            wanted = {size: FULL_CODEC if size == "full" else codec for size in sorted_sizes(sizes.get(split, ()))}
            if wanted or split in manifest.splits:
                codecs[split] = _still_to_make(root, manifest, split, wanted, insisted)
        if not codecs:
            raise UserError(f"No size is asked for the split that {source.location} has. Give --sizes.")
        job = _Job(root, source, manifest, journal, codecs, files)
        job.run(survey, workers or available_cpus())
    return Store(root)


def _classes(root: Path, survey: Survey, listed: list[str] | None, old: Manifest | None) -> list[str]:
    if old is None:
        return label_order(survey, listed)
    if new := {name for counts in survey.counts.values() for name in counts} - set(old.classes):
        raise different_source(root, f"it has no class {some_of(sorted(new))}")
    if listed is not None and listed != old.classes:
        raise UserError(f"{root} has another label order than --classes gives. Pack into a new folder to change it.")
    return label_order(survey, old.classes)


def _codec(manifest: Manifest, journal: Journal, encoding: Encoding | None, quality: int | None) -> Codec:
    """The codec of resized images: what was asked for, else what the store uses, else the default."""
    if encoding == "raw" and quality is not None:
        raise UserError("--quality is for JPEG, and --encoding raw loses nothing. Leave one of them out.")
    columns = [(name, each.codec) for split in journal.splits.values() for name, each in split.items()]
    columns += [(name, each.codec) for split in manifest.splits.values() for name, each in split.columns.items()]
    used = [codec for name, codec in columns if codec and name != "full"]
    fitting = [codec for codec in used if encoding in (None, codec.encoding) and quality in (None, codec.quality)]
    if fitting:
        return fitting[0]
    return Codec(encoding="raw") if encoding == "raw" else Codec(encoding="jpeg", quality=quality or DEFAULT_QUALITY)


def _still_to_make(
    root: Path, manifest: Manifest, split: str, wanted: dict[Size, Codec], insisted: bool
) -> dict[Size, Codec]:
    """The wanted sizes that the store lacks, or holds in files that are missing or cut short."""
    if split not in manifest.splits:
        return wanted
    store, columns = Store(root), manifest.splits[split].columns
    store.column(split, CATALOG)  # nothing can be added or rebuilt without a sound catalog
    to_make = {}
    for size, codec in wanted.items():
        stored = columns[str(size)].codec if str(size) in columns else None
        if stored is None:
            to_make[size] = codec
        elif insisted and stored != codec:
            raise UserError(f"{root} already holds size {size} as {stored}. For {codec}, pack into a new folder.")
        else:
            try:
                store.column(split, size)
            except UserError:
                log.warning("Rebuilding the damaged %s images of size %s.", split, size)
                to_make[size] = stored
    return to_make


class _Job:
    """One pass over the source. Whenever it is killed, the journal tells the next pass what is safely on disk."""

    def __init__(
        self,
        root: Path,
        source: Source,
        manifest: Manifest,
        journal: Journal,
        codecs: dict[str, dict[Size, Codec]],
        files: ExitStack,
    ) -> None:
        self._root, self._source, self._manifest, self._codecs = root, source, manifest, codecs
        self._drop_abandoned(journal)
        self._unlist_damaged()
        # The journal marks the folder as ours before any other file appears in it.
        write_document(root / JOURNAL_NAME, journal)
        self._writers = {
            split: SplitWriter(root / split, manifest.splits.get(split), sizes, journal.splits.get(split, {}), files)
            for split, sizes in codecs.items()
        }
        self._commit()

    def run(self, survey: Survey, workers: int) -> None:
        total, done = self._announce(survey)
        try:
            with Workers(workers) as pool, CountingProgress("packed", total, done) as progress:
                for task, result in pool.render(self._tasks()):
                    image = task.image
                    if isinstance(result, Unreadable):
                        raise UserError(
                            f"Cannot read the image {image.name} in {self._source.location}: {result.reason}. "
                            "Replace or remove it and run the same command again; finished work is kept."
                        )
                    if task.expected_crc not in (None, result.crc):
                        raise different_source(self._root, f"{image.name} has changed")
                    entry = CatalogEntry(image.name, image.class_name, image.nbytes, result.crc)
                    self._writers[image.split].append(task.position, entry, result.stored)
                    progress.advance(1)
                    if time.monotonic() - self._committed > COMMIT_SECONDS:
                        self._commit()
        except UserError:
            self._commit()
            raise
        self._commit()
        for split, writer in self._writers.items():
            self._manifest.splits[split] = writer.finish(self._manifest.classes)
        write_document(self._root / MANIFEST_NAME, self._manifest)
        (self._root / JOURNAL_NAME).unlink()

    def _announce(self, survey: Survey) -> tuple[int, int]:
        """Check that the work fits the disk. Returns how many images it covers, and how many of those are done."""
        total = done = estimate = 0
        for split, codecs in self._codecs.items():
            if codecs:
                written = {size: self._writers[split].columns[str(size)].images for size in codecs}
                left = {size: max(survey.images(split) - count, 0) for size, count in written.items()}
                estimate += estimate_bytes(survey.samples[split], codecs, left)
                total += survey.images(split)
                done += min(written.values())
                log.info("Packing %s at %s.", split, some_of(codecs, 20))
        free = check_free_space(self._root, estimate)
        if done:
            log.info("Continuing after the %s images that are done.", f"{done:,}")
        if total:
            log.info("About %s to write; %s free.", decimal(estimate), decimal(free))
        else:
            log.info("The store already holds these sizes. Checking that the source is the same.")
        return total, done

    def _tasks(self) -> Iterator[Task]:
        for image in self._source.images():
            if writer := self._writers.get(image.split):
                position, codecs, crc = writer.lacking(image)
                if writer.rewound:
                    # The journal must not vouch for positions that are about to hold other images.
                    writer.rewound = False
                    self._commit()
                if codecs:
                    yield Task(image, position, codecs, crc)
        for writer in self._writers.values():
            writer.end_of_source()

    def _commit(self) -> None:
        journal = Journal(splits={split: writer.commit() for split, writer in self._writers.items()})
        write_document(self._root / JOURNAL_NAME, journal)
        self._committed = time.monotonic()

    def _drop_abandoned(self, journal: Journal) -> None:
        """Delete half-made sizes that an earlier command asked for and this one does not."""
        for split, columns in journal.splits.items():
            finished = self._manifest.splits[split].columns if split in self._manifest.splits else {}
            needed = {CATALOG, *map(str, self._codecs[split])} if split in self._codecs else set()
            for name in columns.keys() - needed - finished.keys():
                log.info("Dropping the half-made %s/%s, which is no longer asked for.", split, name)
                for path in column_paths(self._root / split, name):
                    path.unlink(missing_ok=True)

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
