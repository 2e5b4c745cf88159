"""`predict`: the likeliest classes of pictures, and their logits or features."""

import logging
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple, get_args

import torch
from PIL import Image

from fastimagenet.distributed.gpus import claim_device
from fastimagenet.distributed.ranks import DeviceChoice, is_first_rank
from fastimagenet.errors import UserError
from fastimagenet.evaluation.evaluate import cuts_rectangles
from fastimagenet.evaluation.prediction import class_names
from fastimagenet.evaluation.prediction.array_file import ArrayFile, check_free
from fastimagenet.evaluation.prediction.feeds import Feeding, Input, LoosePictures, stored_inputs
from fastimagenet.evaluation.prediction.forward import Forward
from fastimagenet.evaluation.prediction.pictures import Given, find_pictures, is_store
from fastimagenet.evaluation.validation import VAL_BATCH
from fastimagenet.files import user_path
from fastimagenet.loading.framing import Filter
from fastimagenet.loading.stored import StoredImages
from fastimagenet.messages import show_messages
from fastimagenet.models.failures import explained
from fastimagenet.models.layers import DTYPES, cast_network
from fastimagenet.models.preprocessing import given_parts
from fastimagenet.models.same_appearance import require_same_appearance
from fastimagenet.models.trained import Arch, as_classifier, load_trained
from fastimagenet.progress import CountingProgress
from fastimagenet.runs.locate import find_store, staged
from fastimagenet.schedule.recipe import ResizeMode
from fastimagenet.store.format import Exif, Size, parse_size

log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """One picture's likeliest classes, best first. If it could not be labelled, there are none and `error` says why."""

    file: str
    classes: list[str]
    probabilities: list[float]
    error: str | None = None


def predict(
    pictures: Given | Iterable[Given],
    weights: str | Path,
    *,
    top: int = 5,
    logits: str | os.PathLike[str] | None = None,
    features: str | os.PathLike[str] | None = None,
    classes: str | os.PathLike[str] | Sequence[str] | None = None,
    split: str | None = None,
    exif: Exif | None = None,
    size: int | None = None,
    source: Size | None = None,
    rect: bool | None = None,
    arch: Arch | None = None,
    flip_average: bool | None = None,
    crop_pct: float | None = None,
    interpolation: Filter | None = None,
    resize_mode: ResizeMode | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    batch: int = VAL_BATCH,
    precision: str = "fp32",
    device: DeviceChoice = "auto",
    workers: int | None = None,
) -> list[Prediction]:
    """Return a Prediction for each of `pictures`, in order. The arguments from `size` on are those of `evaluate`.

    Args:
        pictures: A file, a folder or a PIL image, or several of them, or a store.
        weights: A run folder, a weights file, "timm:NAME" or "hf:NAME".
        top: How many classes to give for each picture.
        logits, features: A new .npz file for the network's outputs, or for its head's inputs. A backbone without a
            head gives only features, and no classes.
        classes: Names for the network's outputs, or a file that lists them.
        split: Which of a store's splits to label. By default it is "val", if the store has that.
        exif: Whether to "apply" or "ignore" the pictures' EXIF orientation. By default it is as prep chooses.
    """
    return list(Labelling(**locals()))


class Labelling:
    """What `predict` does, as a stream that can be read once. The files are written when it ends."""

    def __init__(
        self,
        pictures: Given | Iterable[Given],
        weights: str | Path,
        *,
        top: int = 5,
        logits: str | os.PathLike[str] | None = None,
        features: str | os.PathLike[str] | None = None,
        classes: str | os.PathLike[str] | Sequence[str] | None = None,
        split: str | None = None,
        exif: Exif | None = None,
        size: int | None = None,
        source: Size | None = None,
        rect: bool | None = None,
        arch: Arch | None = None,
        flip_average: bool | None = None,
        crop_pct: float | None = None,
        interpolation: Filter | None = None,
        resize_mode: ResizeMode | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        batch: int = VAL_BATCH,
        precision: str = "fp32",
        device: DeviceChoice = "auto",
        workers: int | None = None,
    ) -> None:
        show_messages(is_first_rank(), unless_configured=True)
        _check_choices(precision=(precision, DTYPES), device=(device, get_args(DeviceChoice)))
        _check_choices(exif=(exif or "apply", get_args(Exif)))
        _check_counts(top=top, batch=batch, size=size, workers=workers)
        parts = given_parts(
            mean, std, size=size, crop_pct=crop_pct, interpolation=interpolation, resize_mode=resize_mode
        )
        rect, source = cuts_rectangles(rect, resize_mode), parse_size(str(source)) if source else None
        self._files = _new_files(logits=logits, features=features)
        is_one = isinstance(pictures, str | os.PathLike | Image.Image) or not isinstance(pictures, Iterable)
        given: list = [pictures] if is_one else list(pictures)  # type: ignore[arg-type]
        self._store = store = None
        if len(given) == 1 and is_store(given[0]):
            if exif:
                raise UserError("A store's images were turned or not when it was packed. Leave out --exif.")
            self._store = store = find_store(address := os.fspath(given[0]))
            split = split or ("val" if "val" in store.manifest.splits else "train")
            stored_sizes = store.split(split).sizes
        elif split:
            raise UserError("--split is for a store, and these pictures are not one. Give the split's folder itself.")
        else:
            loose = find_pictures(given, exif)

        chosen = claim_device(device)
        for_features = list(self._files) == ["features"]
        trained = load_trained(weights, arch, size, rect, parts, for_features=for_features)
        if trained.outputs or not for_features:
            trained = as_classifier(trained, weights)
        ours, size = trained.description, trained.size
        own_source = parse_size(str(ours.val_source)) if ours and size == ours.val_size else "full"
        rect = bool(ours and ours.rect_val) if rect is None else rect
        flip_average = bool(ours and ours.flip_average) if flip_average is None else flip_average
        self._feeding = feeding = Feeding(trained.preprocessing, rect, batch, DTYPES[precision], chosen, workers)
        self._names: Iterator[str]
        self._inputs: Generator[Input]
        if store and split:
            require_same_appearance(ours, store, split)
            source = store.size_at_least(
                split, source or (own_source if own_source in stored_sizes else stored_sizes[-1])
            )
            store = staged(address, store, {split: [source]})
            images = StoredImages(store, split, source)
            self._count, self._inputs = len(images), stored_inputs(images, feeding)
            self._names = (entry.name for entry in store.catalog(split, range(len(images))))
        else:
            source = source or own_source
            self._count, self._inputs = len(loose), LoosePictures(loose, source, feeding).inputs()
            self._names = (picture.name for picture in loose)

        if not trained.outputs:
            self.classes = []
        elif classes is not None:
            self.classes = class_names.listed_names(trained, classes)
        elif store and split:
            self.classes = class_names.names_in_store(trained, store, split)
        else:
            self.classes = class_names.own_names(trained)
        self.top = min(top, trained.outputs)
        network = cast_network(trained.network, chosen, DTYPES[precision])
        self._forward = Forward(
            network,
            trained.outputs,
            self.top,
            flip_average,
            self._files,
            is_binary=trained.is_binary,
            is_multi_label=trained.is_multi_label,
        )
        log.info(
            "Labelling %s crops of %d pixels%s, from %s at the size %s (%s).",
            *("rectangular" if rect else "centre", size, ", flip-averaged" * flip_average),
            *(f"the store's {split} images" if store else "the pictures", source, trained.preprocessing.in_words()),
        )

    def titles(self) -> dict[str, str]:
        return class_names.titles_of(self.classes, self._store)

    def __iter__(self) -> Iterator[Prediction]:
        for some in self.in_batches():
            yield from some

    def in_batches(self) -> Generator[list[Prediction]]:
        tuning, labelled = torch.backends.cudnn.benchmark, 0
        with ExitStack() as held:
            files = {key: ArrayFile(path, key, self.classes, held) for key, path in self._files.items()}
            held.callback(setattr, torch.backends.cudnn, "benchmark", tuning)
            # Tuning convolutions pays only for a shape that recurs many times.
            recurs = not self._feeding.rect and self._count > 16 * self._feeding.batch
            torch.backends.cudnn.benchmark = tuning and recurs
            held.enter_context(closing(self._inputs))
            progress = held.enter_context(CountingProgress("labelled", self._count))
            doing = f"Labelling at {self._feeding.preprocessing.size} pixels"
            held.enter_context(explained(doing, "Lower --batch.", "Change --size, or add --no-rect."))
            for outputs in self._forward.over(_counted(self._inputs, progress)):
                some = []
                for output, name in zip(outputs, self._names, strict=False):
                    if output.problem:
                        log.warning("%s is not labelled: %s.", name.replace("\n", "\\n"), output.problem.rstrip("."))
                        some.append(Prediction(name, [], [], output.problem))
                        continue
                    labelled += 1
                    some.append(Prediction(name, [self.classes[each] for each in output.best], output.probabilities))
                    for key, file in files.items():
                        file.append(name, output.arrays[key])
                yield some
            if files and not labelled:
                raise UserError("No picture could be labelled, so no file is written. The warnings above say why.")
            for file in files.values():
                file.finish()


def _counted(inputs: Iterable[Input], progress: CountingProgress) -> Iterator[Input]:
    for each in inputs:
        yield each
        progress.advance(len(each.samples))


def _check_choices(**choices: tuple[str, Iterable[str]]) -> None:
    for name, (value, allowed) in choices.items():
        if value not in allowed:
            raise UserError(f"{name} cannot be {value!r}. Make it one of {', '.join(allowed)}.")


def _check_counts(**counts: int | None) -> None:
    for name, number in counts.items():
        if number is not None and number < 1:
            raise UserError(f"{name} cannot be {number}. Make it 1 or more.")


def _new_files(**given: str | os.PathLike[str] | None) -> dict[str, Path]:
    files = {key: user_path(path) for key, path in given.items() if path is not None}
    for path in files.values():
        check_free(path)
    if len({path.resolve() for path in files.values()}) < len(files):
        raise UserError("--logits and --features name the same file. Give each its own.")
    return files
