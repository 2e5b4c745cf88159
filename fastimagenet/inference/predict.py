"""`predict`: the likeliest classes of pictures, and their logits or features."""

import json
import logging
import os
import shutil
import tempfile
import zipfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, get_args

import numpy as np
import torch
from PIL import Image

from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.format import Exif
from fastimagenet.distributed.gpus import claim_device
from fastimagenet.distributed.ranks import is_first_rank
from fastimagenet.errors import UserError
from fastimagenet.inference.answers import class_titles, short_titles
from fastimagenet.inference.average_precision import THRESHOLD
from fastimagenet.inference.inputs import Given, Input, LoosePictures, find_pictures, is_store, stored_inputs
from fastimagenet.inference.options import InferenceOptions
from fastimagenet.inference.setup import FeatureReader, InferenceSetup
from fastimagenet.inference.sigmoids import with_sigmoids
from fastimagenet.inference.validation import logits_for, tuning_if
from fastimagenet.models.matching import listed_names, names_in_store, own_names
from fastimagenet.runs.locate import find_store
from fastimagenet.utils.console import show_messages
from fastimagenet.utils.files import checked_file, require_distinct, writing_atomically

DEFAULT_TOP = 5

log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """What `predict` found for one picture.

    Attributes:
        file: The picture's path, or its name in the store. A PIL image without a file name is called by its position,
            as in `"image 1"`.
        classes: The likeliest classes, best first. It is empty if there is an `error`, or the weights have no head.
        probabilities: The probability of each of those classes, from 0 to 1.
        error: Why the picture could not be labelled, such as that it is missing or damaged. Otherwise it is None.
    """

    file: str
    classes: list[str]
    probabilities: list[float]
    error: str | None = None


class MultiLabelPrediction(Prediction):
    """What `predict` found with multi-label weights: a `Prediction` in which each probability is independent.

    Attributes:
        labels: All the classes whose probability is above 0.5, best first, whatever `top` is. There may be none.
    """

    labels: list[str]


@InferenceOptions.listed_in
def predict(
    pictures: Given | Iterable[Given],
    weights: str | Path,
    *,
    top: int | None = None,
    logits: str | os.PathLike[str] | None = None,
    features: str | os.PathLike[str] | None = None,
    classes: str | os.PathLike[str] | Sequence[str] | None = None,
    split: str | None = None,
    exif: Exif | None = None,
    multi_label: bool = False,
    **options: Any,
) -> list[Prediction]:
    """Label pictures with trained weights.

    Pictures are prepared as `evaluate` prepares a store's, and an answer never depends on the other pictures. Each call
    loads the weights, so give it many pictures at once. For a network to keep, use `load_model`.

    Args:
        pictures: A file, a folder or a PIL image, or several of them, or one store. A folder is searched at every
            depth, and its pictures are sorted by path.
        weights: A run folder, a weights file, `"timm:NAME"` or `"hf:NAME"`. The file may be another program's
            checkpoint, and `"FILE#key"` chooses among several networks in it.
        top: How many classes to give for each picture. By default it is five, and with multi-label weights also any
            others whose probability is above 0.5.
        logits: A new `.npz` file for the network's outputs. Its array `logits` has a row of fp32 for each labelled
            picture, `files` names the rows, and `classes` names the outputs.
        features: The same for the input of the network's head, as the array `features`. Weights without a head, such
            as DINO's, give only these.
        classes: A name for each of the network's outputs, in their order, or a file with one name a line. By default
            they have the names that the weights or the store give them.
        split: Which of a store's splits to label, `"train"` or `"val"`. By default it is `"val"`, if there is one.
        exif: Whether to `"apply"` or `"ignore"` the orientation that a camera noted in a picture. By default it is
            applied, except to ImageNet's own files, as prep does.
        multi_label: Take each output as the logit of a sigmoid of its own, for another program's multi-label weights
            that do not say so.
        **options: `size`, `source`, `rect`, `flip_average`, `arch`, `crop_pct`, `interpolation`, `resize_mode`, `mean`,
            `std`, `batch`, `precision`, `device` and `workers`, which `evaluate` explains. A picture that is not in a
            store is first shrunk to the size `source`, as prep would have stored it.

    Returns:
        A `Prediction` for each picture, in order. One that cannot be read gets a warning, and has an `error`.
            With multi-label weights each is a `MultiLabelPrediction`.

    Raises:
        UserError: If there are no pictures, the weights cannot be read, or a file cannot be written.
    """
    own: dict[str, Any] = {"top": top, "classes": classes, "split": split, "exif": exif, "multi_label": multi_label}
    return list(Labelling(pictures, weights, logits=logits, features=features, **own, **options))


class Labelling:
    """What `predict` does, as a stream that can be read once. The files are written when it ends."""

    def __init__(
        self,
        pictures: Given | Iterable[Given],
        weights: str | Path,
        *,
        top: int | None = None,
        logits: str | os.PathLike[str] | None = None,
        features: str | os.PathLike[str] | None = None,
        classes: str | os.PathLike[str] | Sequence[str] | None = None,
        split: str | None = None,
        exif: Exif | None = None,
        multi_label: bool = False,
        **options: Any,
    ) -> None:
        show_messages(is_first_rank(), unless_configured=True)
        checked = InferenceOptions.checked(options)
        if exif and exif not in get_args(Exif):
            raise UserError(f"exif cannot be {exif!r}. Make it apply or ignore.")
        if top is not None and top < 1:
            raise UserError(f"top cannot be {top}. Make it 1 or more.")
        wanted = {"logits": logits, "features": features}
        self._files = {key: checked_file(f"--{key}", path, ".npz") for key, path in wanted.items() if path is not None}
        require_distinct({f"--{key}": path for key, path in self._files.items()})
        is_one = isinstance(pictures, str | os.PathLike | Image.Image) or not isinstance(pictures, Iterable)
        given: list[Any] = [pictures] if is_one else list(pictures)  # type: ignore[arg-type]
        store = None
        if len(given) == 1 and is_store(given[0]):
            if exif:
                raise UserError("A store's images were turned or not when it was packed. Leave out --exif.")
            store = find_store(os.fspath(given[0]))
            split = split or ("val" if "val" in store.manifest.splits else "train")
            store.split(split)  # a split that it lacks is refused before any weights are read
        elif split:
            raise UserError("--split is for a store, and these pictures are not one. Give the split's folder itself.")
        else:
            loose = find_pictures(given, exif)

        for_features = list(self._files) == ["features"]
        setup = InferenceSetup(weights, checked, claim_device(checked.device), for_features=for_features)
        if multi_label:
            setup.trained = with_sigmoids(setup.trained, weights)
        trained = setup.trained
        if store and split:
            store, source = setup.stage(os.fspath(given[0]), store, split)
            images = StoredImages(store, split, source)
            self._count = len(images)
            self._inputs = stored_inputs(images, setup)
            self._names = (entry.name for entry in store.catalog(split, range(len(images))))
            log.info("Labelling %s, from the store's %s images at the size %s.", setup.in_words(), split, source)
        else:
            self._count = len(loose)
            self._inputs = LoosePictures(loose, setup).inputs()
            self._names = (picture.name for picture in loose)
            log.info("Labelling %s, from the pictures at the size %s.", setup.in_words(), setup.source)

        if not trained.outputs:
            self.classes = []
        elif classes is not None:
            self.classes = listed_names(trained, classes)
        else:
            self.classes = names_in_store(trained, store, split) if store and split else own_names(trained)
        self.top = min(top or DEFAULT_TOP, trained.outputs)
        self.is_multi_label = trained.is_multi_label
        if self.is_multi_label:
            log.info("The weights are multi-label, so each class has a probability of its own.")
        self._lists_all_labels = top is None
        self._store = store
        self._setup = setup
        self._predictor = _Predictor(setup, self.top, list(self._files))

    def titles(self) -> dict[str, str]:
        return short_titles(class_titles(self.classes, self._store))

    def __iter__(self) -> Iterator[Prediction]:
        for some in self.in_batches():
            yield from some

    def in_batches(self) -> Generator[list[Prediction]]:
        """After each batch, yield the predictions that come next in order, which may be none."""
        setup = self._setup
        waiting: dict[int, _Answer] = {}
        done = 0
        labelled = 0
        with (
            ExitStack() as held,
            tuning_if(not setup.rect and self._count > 16 * setup.batch),
            closing(self._inputs),
            setup.running("labelled", self._count) as progress,
        ):
            files = {key: _ArrayFile(path, key, self.classes, held) for key, path in self._files.items()}
            for answers in self._predictor.over(self._inputs):
                progress.advance(len(answers))
                waiting |= answers
                some = []
                while answer := waiting.pop(done, None):
                    done += 1
                    name = next(self._names)
                    some.append(self._prediction(name, answer))
                    if answer.problem:
                        log.warning("%s is not labelled: %s.", name.replace("\n", "\\n"), answer.problem.rstrip("."))
                        continue
                    labelled += 1
                    for key, file in files.items():
                        file.append(name, answer.arrays[key])
                yield some
            if files and not labelled:
                raise UserError("No picture could be labelled, so no file is written. The warnings above say why.")
            for file in files.values():
                file.finish()

    def _prediction(self, name: str, answer: "_Answer") -> Prediction:
        classes = [] if answer.problem else [self.classes[each] for each in answer.best]
        probabilities = answer.probabilities[: len(classes)]
        if not self.is_multi_label:
            return Prediction(name, classes, probabilities, answer.problem)
        listed = None if self._lists_all_labels else self.top
        prediction = MultiLabelPrediction(name, classes[:listed], probabilities[:listed], answer.problem)
        prediction.labels = classes[: answer.labels]
        return prediction


class _Answer(NamedTuple):
    problem: str | None  # if there is one, the rest means nothing
    best: list[int]
    probabilities: list[float]
    labels: int  # how many of `best` a multi-label network gives the picture
    arrays: dict[str, np.ndarray]  # the logits and the features, where they are wanted


class _Predictor:
    """Runs the network on batches. One without classes is a backbone, whose outputs are its features."""

    def __init__(self, setup: InferenceSetup, top: int, arrays: list[str]) -> None:
        self._setup = setup
        self._top = top
        self._arrays = arrays
        self._reader = FeatureReader(setup) if "features" in arrays else None

    def over(self, inputs: Iterable[Input]) -> Iterator[dict[int, _Answer]]:
        """Yield each batch's answers, by the pictures' positions."""
        previous = None
        for samples, images, problems in inputs:
            results = {name: each.to("cpu", non_blocking=True) for name, each in self._compute(images).items()}
            if images.is_cpu:
                yield self._answers(samples, problems, results, None)
                continue
            # A GPU works on this batch while the host deals with the one before.
            copied = torch.cuda.current_stream(images.device).record_event()
            if previous:
                yield self._answers(*previous)
            previous = samples, problems, results, copied
        if previous:
            yield self._answers(*previous)

    @torch.no_grad()
    def _compute(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        trained = self._setup.trained
        results = {}
        if self._reader:
            logits, results["features"] = self._reader.read(images)
        else:
            logits = logits_for(self._setup.network, images, self._setup.flip_average)
        if not trained.outputs:
            none = results["features"][:, :0]
            return results | {"best": none, "probabilities": none, "finite": results["features"].isfinite().all(1)}
        if logits.shape != (len(images), trained.outputs):
            raise UserError(
                f"The network returned scores of shape {list(logits.shape)} for {len(images)} pictures, and its "
                f"weights have {trained.outputs} classes. Return one score for each picture and class."
            )
        results["finite"] = logits.isfinite().all(1)
        if trained.is_multi_label:
            ranked, best = logits.sort(dim=1, descending=True, stable=True)
            results |= {"best": best, "probabilities": ranked.sigmoid(), "labels": (logits > THRESHOLD).sum(1)}
        else:
            # Of five at least, so that a tie goes as it does in validation.
            best = logits.topk(min(max(self._top, 5), trained.outputs)).indices[:, : self._top].contiguous()
            results |= {"best": best, "probabilities": logits.softmax(1).gather(1, best)}
        if "logits" in self._arrays:
            results["logits"] = logits
        return results

    def _answers(
        self,
        samples: np.ndarray,
        problems: dict[int, str],
        results: dict[str, torch.Tensor],
        copied: torch.cuda.Event | None,
    ) -> dict[int, _Answer]:
        if copied:
            copied.synchronize()
        arrays = {name: results[name].numpy().copy() for name in self._arrays}  # out of pinned memory
        best = results["best"].numpy()
        probabilities = results["probabilities"].numpy()
        counts = results["labels"].tolist() if "labels" in results else [0] * len(samples)
        rows = zip(samples.tolist(), results["finite"].tolist(), counts, strict=True)
        return {
            sample: _Answer(
                problems.get(sample, None if finite else "the network's outputs for it are NaN or infinite"),
                best[place, : max(self._top, labels)].tolist(),
                probabilities[place, : max(self._top, labels)].tolist(),
                labels,
                {name: array[place] for name, array in arrays.items()},
            )
            for place, (sample, finite, labels) in enumerate(rows)
        }


class _ArrayFile:
    """An .npz file with a row for each picture.

    An array's header gives its length, so rows wait on the disk, in files without names that a kill cannot leave.
    """

    def __init__(self, path: Path, key: str, classes: Sequence[str], held: ExitStack) -> None:
        self._path = path
        self._key = key
        self._classes = classes
        with self._naming_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._rows, self._names = (held.enter_context(tempfile.TemporaryFile(dir=path.parent)) for _ in range(2))  # noqa: SIM115
        self._count = 0
        self._width = 0
        self._longest_name = 1

    def append(self, name: str, row: np.ndarray) -> None:
        if self._count and len(row) != self._width:
            raise UserError(f"The {self._key} of {name} differ in length from the first picture's. Add --no-rect.")
        with self._naming_errors():
            self._rows.write(row.astype("<f4").tobytes())
            self._names.write(json.dumps(name).encode() + b"\n")
        self._count += 1
        self._width = len(row)
        self._longest_name = max(self._longest_name, len(name))

    def finish(self) -> None:
        text = f"<U{self._longest_name}"
        with (
            self._naming_errors(),
            writing_atomically(self._path, replace=False) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            self._rows.seek(0)
            self._names.seek(0)
            with _array_in(archive, self._key, "<f4", (self._count, self._width)) as array:
                shutil.copyfileobj(self._rows, array)
            with _array_in(archive, "files", text, (self._count,)) as array:
                for line in self._names:
                    array.write(np.array(json.loads(line), text).tobytes())
            with archive.open("classes.npy", "w", force_zip64=True) as array:
                np.save(array, np.array(self._classes))

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"{self._path} cannot be written: {error.strerror}. Choose a folder that you may write to, with room "
                f"for twice the {self._key}."
            ) from None


@contextmanager
def _array_in(archive: zipfile.ZipFile, key: str, dtype: str, shape: tuple[int, ...]) -> Iterator[IO[bytes]]:
    with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
        yield file
