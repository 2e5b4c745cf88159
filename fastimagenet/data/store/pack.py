"""`prep resize-imagenet`: bring a store to hold the wanted sizes of a source, whatever state it is in now."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import numpy as np

from fastimagenet.data.sources import imagenet
from fastimagenet.data.sources.base import Source, Survey
from fastimagenet.data.sources.classes import (
    Found,
    LabelOrder,
    label_order,
    listed_classes,
    names_by_number,
    refuse_header,
    tell_meaning_of_numbers,
    warn_of_surprises,
)
from fastimagenet.data.store.appearance import colour_name, parse_background
from fastimagenet.data.store.codecs import Asked, choose_codecs
from fastimagenet.data.store.duplicates import count_exactly_leaked
from fastimagenet.data.store.forecast import Forecast, forecast
from fastimagenet.data.store.format import (
    CATALOG,
    JOURNAL_NAME,
    MANIFEST_NAME,
    Appearance,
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
from fastimagenet.data.store.holdout import HeldOut
from fastimagenet.data.store.job import PackJob, no_size_asked
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.split_writer import different_source, read_catalog
from fastimagenet.data.store.white_level import UnmeasuredError, find_white_level, measure, require_room, tell_of_scale
from fastimagenet.errors import UserError, some_of
from fastimagenet.recipe import Recipe
from fastimagenet.utils.class_lists import ClassList
from fastimagenet.utils.files import HeldFolder, is_unused, sole_writer
from fastimagenet.utils.limits import available_cpus

SizesBySplit = Mapping[str, Collection[Size]]
DEFAULT_SIZES: SizesBySplit = {"train": (128, 160, 224), "val": (128, 160, 224, "full")}

log = logging.getLogger(__name__)


def pack(source: Source, root: str | Path, sizes: SizesBySplit = DEFAULT_SIZES, **options: Any) -> Store:
    """As `fastimagenet.pack`, for a source that is already open, and with each split's own sizes."""
    return Prep(source, root, sizes, **options).run()


class Prep:
    """Makes, continues, extends or repairs the store at `root`. Only `run` writes anything.

    The options are those of `fastimagenet.pack`. Any that is None defaults to what the store already uses.
    """

    def __init__(
        self,
        source: Source,
        root: str | Path,
        sizes: SizesBySplit,
        *,
        recipes: Sequence[Recipe] = (),
        classes: Sequence[str] | ClassList | None = None,
        encoding: Encoding | None = None,
        quality: int | None = None,
        val_encoding: Encoding | None = None,
        val_quality: int | None = None,
        workers: int | None = None,
        exif: Exif | None = None,
        background: str | Sequence[int] | None = None,
        white_level: int | None = None,
        val_fraction: float | None = None,
        seed: int | None = None,
        skip_bad: int = 0,
    ) -> None:
        if exif not in (None, *get_args(Exif)):
            raise UserError(f"exif cannot be {exif!r}. Make it one of {', '.join(get_args(Exif))}.")
        if workers is not None and workers < 1:
            raise UserError(f"workers cannot be {workers}. Make it 1 or more.")
        if isinstance(classes, Sequence) and len(set(classes)) < len(classes):
            raise UserError("`classes` has a name more than once. Give each class a name of its own.")
        self._root = root = Path(root)
        self._sizes = sizes
        self._recipes = recipes
        self._skip_bad = skip_bad
        self._workers = workers or available_cpus()
        self._classes = classes
        self._asked = {"train": Asked(encoding, quality), "val": Asked(val_encoding, val_quality, "val_")}
        self._label_list = source.label_list
        self._old = old = read_document(root / MANIFEST_NAME, Manifest)
        journal = None if old else read_document(root / JOURNAL_NAME, Journal)
        if not (old or journal or is_unused(root)):
            raise UserError(f"{root} holds other files and is not a store. Give a new or empty folder as DATA.")
        before = old.reading if old else journal.reading if journal else None
        given = {"exif": exif, "val_fraction": val_fraction, "seed": seed}
        self._reading = reading = self._merged_reading(source, before, given)
        if reading.val_fraction:
            self._source: Source = HeldOut(source, reading, Store(root, old) if old else None)
        else:
            self._source = source
        self._survey = survey = self._source.survey()
        self._require_lists_used(all(split.exact for split in survey.values()))
        if not (("train" in survey and sizes.get("train")) or self._asked["val"]):
            self._asked["val"] = self._asked["train"]  # there is nothing else that they could be meant for
        seen = {
            split: each.counts or {name for image in each.samples for name in image.class_names}
            for split, each in survey.items()
        }
        listed = list(self._listed(seen)) or None
        self._from_imagenet = _is_from_imagenet(source, survey, listed)
        if self._from_imagenet and not before:
            reading.exif = exif or "ignore"
            reading.appearance = Appearance(white_level=None)
        self._level_is_given = white_level is not None
        is_open = not reading.appearance.white_level or bool(journal and journal.finds_white_level)
        self._finds_level = is_open and not self._level_is_given
        reading.appearance = self._merged_appearance(background, white_level)
        _announce(source, survey, reading)
        if source.for_validation and val_fraction is None and "train" not in survey:
            log.info("This set is published for validation; --val-fraction changes that.")
        # Where a listing tells the classes, a source that is refused costs no time and leaves no folder behind.
        counts = {split: each.counts for split, each in survey.items() if each.counts}
        names = names_by_number(counts, source.classes, listed)
        imagenet.check_numbering(source.classes.first_validation, names, "train" in survey)
        self._label_order(counts, listed)

    def forecast(self) -> Forecast:
        manifest, journal = self._documents()
        codecs = self._still_to_make(manifest, journal)
        return forecast(self._root, self._survey, manifest, journal, self._sizes, codecs, self._recipes, self._workers)

    def run(self) -> Store:
        if isinstance(self._source, HeldOut):
            self._survey = self._source.choose(self._survey, self._workers)
            self._require_lists_used(all(split.exact for split in self._survey.values()))
        with sole_writer(self._root) as held:
            self._old = read_document(self._root / MANIFEST_NAME, Manifest)  # another prep may have finished since
            journal = read_document(self._root / JOURNAL_NAME, Journal)
            # The source may have changed since an earlier attempt found its level.
            measured = bool(
                self._finds_level and journal and journal.reading and journal.reading.appearance.white_level
            )
            if measured:
                self._measure()
            try:
                job = self._pack(held, measured)
            except UnmeasuredError:
                self._measure()
                job = self._pack(held, measured=True)
        store = Store(self._root)
        for split in store.manifest.splits.keys() - job.classes_found.keys():
            # It is no error, since each split may come from a source of its own.
            if lacking := sorted_sizes(set(self._sizes.get(split, ())) - set(store.split(split).sizes)):
                log.warning(
                    "This source has no %s images, so the store's still lack size %s. Run prep on their source too.",
                    *(split, some_of(lacking)),
                )
        is_plain = not (self._reading.val_fraction or store.multi_label)
        if is_plain and imagenet.has_imagenet_classes(store.classes, self._from_imagenet):
            _warn_if_not_all_of_imagenet(store)
        _tell_of_copies(store)
        return store

    def _measure(self) -> None:
        measured = measure(self._source, self._workers)
        appearance = self._reading.appearance
        if self._finds_level:
            self._reading.appearance = appearance.model_copy(update={"white_level": find_white_level(measured)})
        elif appearance.white_level and not self._level_is_given and self._old:
            require_room(measured, appearance.white_level)
        if level := self._reading.appearance.white_level:
            tell_of_scale(measured, level)

    def _pack(self, held: HeldFolder, measured: bool) -> PackJob:
        source = self._source
        with ExitStack() as files:
            manifest, journal = self._documents()
            job = PackJob(
                held, source, manifest, journal, self._still_to_make(manifest, journal), self._skip_bad, files
            )
            job.run(self._survey, self._workers, measured)
            self._require_lists_used(all_are_placed=True)
            if self._reading.multi_label and job.classes_found and not any(job.classes_found.values()):
                raise UserError(f"No image of {source.location} has a class. Check the labels, and --label-column.")
            titles = self._listed(job.classes_found)
            listed = list(titles) or None
            order = self._label_order(job.classes_found, listed)
            self._check_imagenets_labels(job.classes_found, order, listed)
            warn_of_surprises(
                order, job.classes_found, source.classes, listed or manifest.classes or None, self._reading.multi_label
            )
            words = {**source.classes.titles, **manifest.titles, **{name: t for name, t in titles.items() if t}}
            manifest.titles = {name: words[name] for name in order.classes if words.get(name)}
            if listed:
                tell_meaning_of_numbers(order, job.classes_found, source.classes, manifest.titles)
            job.finish(order, self._workers)
        return job

    def _require_lists_used(self, all_are_placed: bool) -> None:
        if self._label_list and all_are_placed:
            self._label_list.require_used()

    def _listed(self, found: Found) -> Mapping[str, str]:
        """Return the classes that the user listed, each with its title or an empty string."""
        if isinstance(self._classes, ClassList):
            return listed_classes(self._classes, found, self._source.classes, self._old.classes if self._old else ())
        return dict.fromkeys(self._classes or (), "")

    def _label_order(self, found: Found, listed: list[str] | None) -> LabelOrder:
        own = self._source.classes
        if self._old:
            if listed not in (None, self._old.classes):
                raise UserError(
                    f"{self._root} has another label order than --classes gives. Leave --classes out to keep the "
                    "store's, or pack into a new folder."
                )
            listed = self._old.classes
            unknown = {name for names in found.values() for name in names} - set(listed)
            if new := [name for name in unknown if not (own.numbered and name.isdecimal())]:
                raise different_source(self._root, f"it has no class {some_of(sorted(new))}")
        elif listed:
            refuse_header(listed[0], found)
        reading = self._reading
        return label_order(found, own, listed, gaps_in_val=bool(reading.val_fraction), multi_label=reading.multi_label)

    def _check_imagenets_labels(self, found: Found, order: LabelOrder, listed: list[str] | None) -> None:
        own = self._source.classes
        packed = read_catalog(self._root / "val", -1) if "val" in found and (self._root / "val").exists() else ()
        first = imagenet.first_validation_classes((entry.name, entry.class_name) for entry in packed)
        names = names_by_number(found, own, listed) or order.classes
        numbering = imagenet.check_numbering(own.first_validation | first, names, "train" in found)
        for warning in filter(None, (numbering, imagenet.unusual_order(order.classes))):
            log.warning("%s", warning)

    def _merged_reading(self, source: Source, before: Reading | None, given: Mapping[str, object]) -> Reading:
        """Merge the given options with those that the store was begun with."""
        merged = before.model_dump() if before else {"exif": "apply", "val_fraction": float(source.for_validation)}
        for name, value in given.items():
            if value is not None:
                self._require_unchanged(name, merged.get(name), value)
                merged[name] = value
        lists = [str(path) for path in source.label_files]
        labels = {
            "labels": next(iter(lists), None),
            "more_labels": lists[1:],
            "label_column": source.label_column,
            "split_column": source.split_column,
            "sidecar": source.has_sidecar,
            "multi_label": source.multi_label,
            "label_separator": source.label_separator,
        }
        return Reading.model_validate(merged | labels)

    def _merged_appearance(self, background: str | Sequence[int] | None, level: int | None) -> Appearance:
        if level is not None and not (isinstance(level, int) and 0 < level < 2**31):
            raise UserError(f"The white level cannot be {level!r}. Give the value that stands for white, such as 4095.")
        before = self._reading.appearance
        colour = before.background if background is None else parse_background(background)
        self._require_unchanged("background", colour_name(before.background), colour_name(colour))
        if before.white_level and level:
            self._require_unchanged("white_level", before.white_level, level)
        return Appearance(background=colour, white_level=level or before.white_level)

    def _require_unchanged(self, name: str, before: object, value: object) -> None:
        if self._old and value != before:
            option = "--" + name.replace("_", "-")
            raise UserError(f"{self._root} was packed with {option} {before}. For {value}, pack into a new folder.")

    def _documents(self) -> tuple[Manifest, Journal]:
        """Return the manifest and the journal to go on from."""
        manifest = Manifest(source=self._source.location, form=self._source.form, reading=self._reading, classes=[])
        if self._old:
            manifest.classes = self._old.classes
            manifest.titles = self._old.titles
            manifest.splits = self._old.splits
            manifest.near_copies = self._old.near_copies
        elif isinstance(self._source, HeldOut):
            manifest.near_copies = self._source.near_copies
        journal = read_document(self._root / JOURNAL_NAME, Journal) or Journal()
        journal.finds_white_level = self._finds_level
        if journal.reading and (changed := _changed_option(journal.reading, self._reading)):
            log.info("Starting again, since %s has changed.", changed)
            for column in (column for split in journal.splits.values() for column in split.values()):
                column.images = 0
        return manifest, journal

    def _still_to_make(self, manifest: Manifest, journal: Journal) -> dict[str, dict[Size, Codec]]:
        sizes = {split: self._sizes.get(split, ()) for split in self._survey}
        chosen = choose_codecs(sizes, self._asked, self._recipes, manifest, journal)
        codecs = {
            split: _lacking(self._root, manifest, split, wanted)
            for split, wanted in chosen.items()
            if wanted or split in manifest.splits
        }
        if not codecs:
            raise no_size_asked(self._source)
        return codecs


def _is_from_imagenet(source: Source, survey: Survey, listed: list[str] | None) -> bool:
    """Whether the images are ImageNet's, all or some. This is needed before the pass, so a sample decides."""
    samples = (image for split in survey.values() for image in split.samples)
    return (
        source.imagenet
        or any(names and all(map(imagenet.WNID.fullmatch, names)) for names in (listed, source.classes.names))
        or all(
            any(map(imagenet.WNID.fullmatch, each.class_names)) or imagenet.IMAGE_NAME.search(each.name)
            for each in samples
        )
    )


def _changed_option(before: Reading, now: Reading) -> str | None:
    """Return what makes the images that are packed so far out of date, if anything does."""
    if before.exif != now.exif:
        return "--exif"
    if before.appearance.background != now.appearance.background:
        return "--background"
    # Without a level, no 16-bit picture has been packed yet.
    return None if before.appearance.white_level in (None, now.appearance.white_level) else "the white level"


def _announce(source: Source, survey: Survey, reading: Reading) -> None:
    if all(split.exact for split in survey.values()):
        found = " and ".join(f"{each.images:,} {split}" for split, each in survey.items())
    else:
        is_guess = any(split.counts is None for split in survey.values())
        found = f"{'roughly ' * is_guess}{sum(split.images for split in survey.values()):,}"
    log.info("Found %s: %s images.", source.form, found)
    log.info("EXIF orientation is %s; --exif changes that.", "ignored" if reading.exif == "ignore" else "applied")
    if "val" not in survey:
        log.warning(
            "This source has no validation images, and training needs some. To hold out a share of each class, "
            "pack into a new folder with --val-fraction 0.1; to make it all validation images, --val-fraction 1."
        )


def _tell_of_copies(store: Store) -> None:
    if (leaked := count_exactly_leaked(store)) is not None:
        log.info(
            "Exact copies of training images: %s of the %s validation images. "
            "`fastimagenet prep duplicates` also finds resized and re-encoded ones.",
            *(f"{leaked:,}", f"{store.split('val').images:,}"),
        )


def _warn_if_not_all_of_imagenet(store: Store) -> None:
    for split, info in store.manifest.splits.items():
        counts = np.bincount(store.labels(split), minlength=len(store.classes)).tolist()
        names = (entry.name for entry in read_catalog(store.root / split, info.images))
        if text := imagenet.differences(split, dict(zip(store.classes, counts, strict=True)), names):
            log.warning("%s", text)


def _lacking(root: Path, manifest: Manifest, split: str, wanted: dict[Size, Codec]) -> dict[Size, Codec]:
    """The wanted sizes that the store lacks, or holds in files that are missing or cut short."""
    if split not in manifest.splits:
        return wanted
    store = Store(root)
    columns = manifest.splits[split].columns
    store.column(split, CATALOG)  # nothing can be added or rebuilt without a sound catalog
    to_make = {}
    for size, codec in wanted.items():
        stored = columns[str(size)].codec if str(size) in columns else None
        if stored is None:
            to_make[size] = codec
        elif stored != codec:
            raise UserError(
                f"{root} already holds size {size} as {stored} in its {split} split. "
                f"For {codec}, choose another size, or pack into a new folder."
            )
        else:
            try:
                store.column(split, size)
            except UserError:
                log.warning("The %s images of size %s are damaged, and have to be rebuilt.", split, size)
                to_make[size] = stored
    return to_make
