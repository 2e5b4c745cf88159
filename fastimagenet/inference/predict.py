"""`predict`: the likeliest classes of pictures, and their logits or features."""

import logging
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch
from PIL import Image
from torch import nn

from fastimagenet.data.loader.framing import Filter
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.sources import imagenet
from fastimagenet.data.sources.classes import read_class_list
from fastimagenet.data.store.format import Exif, Size, parse_size
from fastimagenet.data.store.reader import Store
from fastimagenet.distributed.gpus import claim_device
from fastimagenet.distributed.ranks import DeviceChoice, is_first_rank
from fastimagenet.errors import UserError, some_of
from fastimagenet.inference.array_file import ArrayFile, check_free
from fastimagenet.inference.evaluate import cuts_rectangles
from fastimagenet.inference.inputs import Feeding, Given, Input, LoosePictures, find_pictures, is_store, stored_inputs
from fastimagenet.inference.validation import VAL_BATCH
from fastimagenet.models import from_timm
from fastimagenet.models.failures import explained
from fastimagenet.models.fine_tuning import head_names
from fastimagenet.models.layers import DTYPES, cast_network, logits_of
from fastimagenet.models.matching import outputs_by_class, require_same_appearance
from fastimagenet.models.preprocessing import given_parts
from fastimagenet.models.trained import Arch, Trained, as_classifier, load_trained
from fastimagenet.recipe.recipe import ResizeMode
from fastimagenet.runs.locate import find_store, staged
from fastimagenet.utils.console import CountingProgress, show_messages
from fastimagenet.utils.files import user_path

log = logging.getLogger(__name__)


def listed_names(trained: Trained, classes: str | os.PathLike[str] | Sequence[str]) -> list[str]:
    if isinstance(classes, str | os.PathLike):
        names = list(read_class_list(user_path(classes)).choose(set(trained.classes or ()), False, []))
    else:
        names = [str(name) for name in classes]
    if len(names) != trained.outputs:
        raise UserError(
            f"The network has {trained.outputs} outputs, and the class list has {len(names)} names. List one for each."
        )
    own = {name: output for output, name in enumerate(trained.classes or ())}
    if moved := [name for output, name in enumerate(names) if own.get(name, output) != output]:
        raise UserError(
            f"The weights have {some_of(moved, 3)} in other places than the class list. Leave the list out."
        )
    return names


def names_in_store(trained: Trained, store: Store, split: str) -> list[str]:
    """Name the outputs as `evaluate` matches them. Unlike there, a store of other classes is no error."""
    present = [store.classes[label] for label in np.unique(store.labels(split))]
    try:
        name_of = {output: name for name, output in outputs_by_class(store.classes, present, trained).items()}
    except UserError:
        return own_names(trained)
    return [name_of.get(output, str(own)) for output, own in enumerate(trained.classes or range(trained.outputs))]


def own_names(trained: Trained) -> list[str]:
    if trained.classes:
        return trained.classes
    names = [str(output) for output in range(trained.outputs)]
    taken = "Numbering them from 0"
    if trained.outputs == imagenet.CLASSES:
        with suppress(UserError):  # timm, which has the list, is not installed
            names = from_timm.imagenet_classes()
            taken = "Taking them to be ImageNet's 1,000, sorted by wnid"
    log.warning("The weights do not name their classes. %s. To name them, add --classes FILE.", taken)
    return names


def titles_of(names: Sequence[str], store: Store | None) -> dict[str, str]:
    """Return words for classes whose names are codes, from the store, or for wnids from timm if it is installed."""
    if store and store.manifest.titles:
        return store.manifest.titles
    if all(map(imagenet.WNID.fullmatch, names)):
        with suppress(ImportError, KeyError):
            from timm.data import ImageNetInfo

            known = ImageNetInfo()
            return {name: known.label_name_to_description(name) for name in names}
    return {}


_NO_FEATURES = "Leave out --features, or end the network with an nn.Linear that takes one vector a picture."


class Output(NamedTuple):
    problem: str | None  # if there is one, the rest means nothing
    best: list[int]
    probabilities: list[float]
    arrays: dict[str, np.ndarray]  # the logits and the features, where they are wanted


class Forward:
    def __init__(
        self,
        network: nn.Module,
        classes: int,
        top: int,
        flip_average: bool,
        arrays: Iterable[str],
        *,
        is_binary: bool = False,
        is_multi_label: bool = False,
    ) -> None:
        """A network of no `classes` is a backbone, whose outputs are its features."""
        self._network = network.eval()
        self._classes = classes
        self._top = top
        self._flip_average = flip_average
        self._is_multi_label = is_multi_label
        self._arrays = list(arrays)
        self._head_inputs = list[torch.Tensor]()
        if "features" in self._arrays and classes:
            if not (head := head_names(network, 1 if is_binary else classes)):
                raise UserError(f"The network has no layer with {classes} outputs to be its head. {_NO_FEATURES}")
            name = head[0].rpartition(".")[0].partition(".parametrizations.")[0]
            network.get_submodule(name).register_forward_pre_hook(self._keep_head_input)

    def over(self, inputs: Iterable[Input]) -> Iterator[list[Output]]:
        """After each batch, yield the outputs that come next in order, which may be none."""
        waiting: dict[int, Output] = {}
        given = 0
        for outputs in self._by_batch(inputs):
            waiting.update(outputs)
            ready = []
            while given in waiting:
                ready.append(waiting.pop(given))
                given += 1
            yield ready

    def _by_batch(self, inputs: Iterable[Input]) -> Iterator[dict[int, Output]]:
        previous = None
        for samples, images, problems in inputs:
            results = {name: each.to("cpu", non_blocking=True) for name, each in self._compute(images).items()}
            if images.is_cpu:
                yield self._outputs(samples, problems, results, None)
                continue
            # A GPU works on this batch while the host deals with the one before.
            copied = torch.cuda.current_stream(images.device).record_event()
            if previous:
                yield self._outputs(*previous)
            previous = samples, problems, results, copied
        if previous:
            yield self._outputs(*previous)

    @torch.no_grad()
    def _compute(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        self._head_inputs.clear()
        logits = logits_of(self._network(images)).float()
        if self._flip_average:
            logits = (logits + logits_of(self._network(images.flip(3))).float()) / 2
        if not self._classes:
            features = logits.mean((2, 3)) if logits.ndim == 4 else logits
            none = features[:, :0]
            return {
                "best": none,
                "probabilities": none,
                "finite": features.isfinite().flatten(1).all(1),
                "features": features,
            }
        if logits.shape != (len(images), self._classes):
            raise UserError(
                f"The network returned scores of shape {list(logits.shape)} for {len(images)} pictures, and its "
                f"weights have {self._classes} classes. Return one score for each picture and class."
            )
        # Of five at least, so that a tie goes as it does in validation.
        best = logits.topk(min(max(self._top, 5), self._classes)).indices[:, : self._top].contiguous()
        probabilities = logits.sigmoid() if self._is_multi_label else logits.softmax(1)
        results = {"best": best, "probabilities": probabilities.gather(1, best), "finite": logits.isfinite().all(1)}
        if "logits" in self._arrays:
            results["logits"] = logits
        if "features" in self._arrays:
            if not self._head_inputs or any(each.shape[:-1] != (len(images),) for each in self._head_inputs):
                raise UserError(f"The network does not call its head with one vector for each picture. {_NO_FEATURES}")
            # The head runs again for the mirror image, and in a spiking network for each time step.
            results["features"] = torch.stack(self._head_inputs).mean(0)
        return results

    def _keep_head_input(self, head: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        for features in arguments[:1]:
            features = features.to(torch.float32, copy=True)
            self._head_inputs.append(features.mean((2, 3)) if isinstance(head, nn.Conv2d) else features)

    def _outputs(
        self,
        samples: np.ndarray,
        problems: dict[int, str],
        results: dict[str, torch.Tensor],
        copied: torch.cuda.Event | None,
    ) -> dict[int, Output]:
        if copied:
            copied.synchronize()
        arrays = {name: results[name].numpy().copy() for name in self._arrays}  # out of pinned memory
        rows = zip(
            samples.tolist(), *(results[name].tolist() for name in ("finite", "best", "probabilities")), strict=True
        )
        return {
            sample: Output(
                problems.get(sample, None if finite else "the network's outputs for it are NaN or infinite"),
                best,
                probabilities,
                {name: array[place] for name, array in arrays.items()},
            )
            for place, (sample, finite, best, probabilities) in enumerate(rows)
        }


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
        rect = cuts_rectangles(rect, resize_mode)
        source = parse_size(str(source)) if source else None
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
        ours = trained.description
        size = trained.size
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
            self._count = len(images)
            self._inputs = stored_inputs(images, feeding)
            self._names = (entry.name for entry in store.catalog(split, range(len(images))))
        else:
            source = source or own_source
            self._count = len(loose)
            self._inputs = LoosePictures(loose, source, feeding).inputs()
            self._names = (picture.name for picture in loose)

        if not trained.outputs:
            self.classes = []
        elif classes is not None:
            self.classes = listed_names(trained, classes)
        elif store and split:
            self.classes = names_in_store(trained, store, split)
        else:
            self.classes = own_names(trained)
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
        return titles_of(self.classes, self._store)

    def __iter__(self) -> Iterator[Prediction]:
        for some in self.in_batches():
            yield from some

    def in_batches(self) -> Generator[list[Prediction]]:
        tuning = torch.backends.cudnn.benchmark
        labelled = 0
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
