"""`prep resize-imagenet`: bring a store to hold the wanted sizes of a source, whatever state it is in now."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from fastimagenet.cpus import available_cpus
from fastimagenet.errors import UserError, some_of
from fastimagenet.files import is_unused, sole_writer
from fastimagenet.sources import Source, Survey, imagenet
from fastimagenet.sources.classes import LabelOrder, label_order, warn_of_surprises
from fastimagenet.sources.holdout import HeldOut
from fastimagenet.store.format import (
    CATALOG,
    JOURNAL_NAME,
    MANIFEST_NAME,
    Codec,
    Encoding,
    Exif,
    Journal,
    Manifest,
    Reading,
    Size,
    read_document,
    sorted_sizes,
)
from fastimagenet.store.job import PackJob, no_size_asked
from fastimagenet.store.reader import Store
from fastimagenet.store.split_writer import different_source, read_catalog

DEFAULT_SIZES: Mapping[str, Collection[Size]] = {"train": (128, 160, 224), "val": (128, 160, 224, "full")}
DEFAULT_QUALITY = 90
# Raw originals would take ten times the space. Only images that are not ordinary JPEGs are encoded at this quality.
FULL_CODEC = Codec(encoding="jpeg", quality=98)

log = logging.getLogger(__name__)


def pack(
    source: Source,
    root: str | Path,
    sizes: Mapping[str, Collection[Size]] = DEFAULT_SIZES,
    *,
    classes: Sequence[str] | Mapping[str, str] | None = None,
    encoding: Encoding | None = None,
    quality: int | None = None,
    workers: int | None = None,
    exif: Exif | None = None,
    val_fraction: float | None = None,
    seed: int | None = None,
    skip_bad: int = 0,
) -> Store:
    """Make, continue, extend or repair the store at `root`. `sizes` are by split.

    Options that are None default to what the store already uses. `classes` are in label order, with or without titles.
    """
    root, listed = Path(root), list(classes) if classes else None
    titles = {name: title for name, title in classes.items() if title} if isinstance(classes, Mapping) else {}
    if not (is_unused(root) or (root / MANIFEST_NAME).exists() or (root / JOURNAL_NAME).exists()):
        raise UserError(f"{root} holds other files and is not a store. Give a new or empty folder as DATA.")
    reading = _reading(root, source, {"exif": exif, "val_fraction": val_fraction, "seed": seed})
    if reading.val_fraction:
        source = HeldOut(source, reading.val_fraction, reading.seed)
    survey = source.survey()
    from_imagenet = imagenet.is_from_imagenet(source, survey, listed)
    if "exif" not in reading.model_fields_set:
        reading.exif = "ignore" if from_imagenet else "apply"
    _announce(source, survey, reading)
    # Where a listing tells the classes, a source that is refused costs no time and leaves no folder behind.
    _label_order(root, source, {split: each.counts for split, each in survey.items() if each.counts}, listed)
    with sole_writer(root), ExitStack() as files:
        old = read_document(root / MANIFEST_NAME, Manifest)
        manifest = Manifest(source=source.location, form=source.form, reading=reading, classes=[])
        if old:
            manifest.classes, manifest.titles, manifest.splits = old.classes, old.titles, old.splits
        journal = read_document(root / JOURNAL_NAME, Journal) or Journal()
        if journal.reading and journal.reading.exif != reading.exif:
            log.info("Starting again, since --exif has changed.")
            for column in (column for split in journal.splits.values() for column in split.values()):
                column.images = 0
        codec = _codec(manifest, journal, encoding, quality)
        insisted = encoding is not None or quality is not None
        codecs = {}
        for split in survey:
            wanted = {size: FULL_CODEC if size == "full" else codec for size in sorted_sizes(sizes.get(split, ()))}
            if wanted or split in manifest.splits:
                codecs[split] = _still_to_make(root, manifest, split, wanted, insisted)
        if not codecs:
            raise no_size_asked(source)
        job = PackJob(root, source, manifest, journal, codecs, skip_bad, files)
        job.run(survey, workers or available_cpus())
        order = _label_order(root, source, job.classes_found, listed)
        warn_of_surprises(order, job.classes_found, listed or manifest.classes or None)
        words = {**source.classes.titles, **manifest.titles, **titles}
        manifest.titles = {name: words[name] for name in order.classes if words.get(name)}
        job.finish(order)
    store = Store(root)
    if not reading.val_fraction and imagenet.has_imagenet_classes(store.classes, from_imagenet):
        _warn_if_not_all_of_imagenet(store)
    return store


def _reading(root: Path, source: Source, options: Mapping[str, object]) -> Reading:
    """Merge the given options with those that the store was begun with. A finished store's cannot change."""
    finished = read_document(root / MANIFEST_NAME, Manifest)
    earlier = finished or read_document(root / JOURNAL_NAME, Journal)
    before = earlier.reading.model_dump() if earlier and earlier.reading else {}
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if finished and value != before[name]:
            option = "--" + name.replace("_", "-")
            raise UserError(f"{root} was packed with {option} {before[name]}. For {value}, pack into a new folder.")
    return Reading.model_validate(before | given | {"labels": source.label_file and str(source.label_file)})


def _announce(source: Source, survey: Survey, reading: Reading) -> None:
    if all(split.exact for split in survey.values()):
        found = " and ".join(f"{each.images:,} {split}" for split, each in survey.items())
    else:
        found = f"roughly {sum(split.images for split in survey.values()):,}"
    log.info("Found %s: %s images.", source.form, found)
    log.info("EXIF orientation is %s; --exif changes that.", "ignored" if reading.exif == "ignore" else "applied")
    if "val" not in survey:
        log.warning(
            "This source has no validation images, and training needs some. To hold out a share of each class, "
            "pack into a new folder with --val-fraction 0.1; to make it all validation images, --val-fraction 1."
        )


def _label_order(
    root: Path, source: Source, found: Mapping[str, Collection[str]], listed: list[str] | None
) -> LabelOrder:
    old, held_out = read_document(root / MANIFEST_NAME, Manifest), isinstance(source, HeldOut)
    if old is None:
        return label_order(found, source.classes, listed, gaps_in_val=held_out)
    if listed is not None and listed != old.classes:
        raise UserError(f"{root} has another label order than --classes gives. Pack into a new folder to change it.")
    names = {name for split in found.values() for name in split}
    if new := {name for name in names - set(old.classes) if not (source.classes.numbered and name.isdecimal())}:
        raise different_source(root, f"it has no class {some_of(sorted(new))}")
    return label_order(found, source.classes, old.classes, gaps_in_val=held_out)


def _warn_if_not_all_of_imagenet(store: Store) -> None:
    for split, info in store.manifest.splits.items():
        counts = np.bincount(store.labels(split), minlength=len(store.classes)).tolist()
        names = (entry.name for entry in read_catalog(store.root / split, info.images))
        if text := imagenet.differences(split, dict(zip(store.classes, counts, strict=True)), names):
            log.warning("%s", text)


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
