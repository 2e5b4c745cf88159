"""Whether weights give each class a probability of its own, and whether that suits a store."""

import logging
from dataclasses import replace
from pathlib import Path

from fastimagenet.data.store.reader import Store
from fastimagenet.errors import UserError
from fastimagenet.models.trained import Trained

log = logging.getLogger(__name__)


def with_sigmoids(trained: Trained, weights: str | Path) -> Trained:
    """Take the user's word that another program's weights are multi-label."""
    if _is_surely_single_label(trained):
        raise UserError(f"{weights} was trained to choose one class for each picture. Leave out --multi-label.")
    return replace(trained, is_multi_label=True)


def require_same_kind(trained: Trained, weights: str | Path, store: Store, address: str) -> None:
    if trained.is_multi_label == store.multi_label:
        return
    if trained.is_multi_label:
        raise UserError(
            f"{weights} is multi-label, and {address} has one label for each image. Pack the images into a new store "
            "with --labels FILE and --multi-label, and evaluate on that."
        )
    if _is_surely_single_label(trained):
        raise UserError(
            f"{weights} chooses one class for each picture, and {address} is a multi-label store. Evaluate weights "
            "that were trained on such a store, or use a single-label store and give its lists of labels as --labels."
        )
    if trained.classes:
        raise UserError(
            f"{address} is a multi-label store, and the settings of {weights} do not say that it is multi-label. If it "
            "was trained with a sigmoid for each class, add --multi-label."
        )
    log.warning("%s does not say whether it is multi-label. Assuming that it is, as the store is.", weights)


def _is_surely_single_label(trained: Trained) -> bool:
    return trained.is_binary or bool(trained.description and not trained.is_multi_label)
