"""What to call each of a network's outputs."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fastimagenet.errors import UserError, some_of
from fastimagenet.files import user_path
from fastimagenet.models import from_timm
from fastimagenet.models.class_order import outputs_by_class
from fastimagenet.models.trained import Trained
from fastimagenet.sources import imagenet
from fastimagenet.sources.classes import read_class_list
from fastimagenet.store.reader import Store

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
    names, taken = [str(output) for output in range(trained.outputs)], "Numbering them from 0"
    if trained.outputs == imagenet.CLASSES:
        with suppress(UserError):  # timm, which has the list, is not installed
            names, taken = from_timm.imagenet_classes(), "Taking them to be ImageNet's 1,000, sorted by wnid"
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
