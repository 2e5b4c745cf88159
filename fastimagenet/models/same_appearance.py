"""Whether a store shows its transparent and 16-bit pictures as trained weights saw theirs."""

import logging

from fastimagenet.errors import UserError
from fastimagenet.models.weight_files import Description
from fastimagenet.store.appearance import colour_name
from fastimagenet.store.reader import Store

log = logging.getLogger(__name__)


def require_same_appearance(ours: Description | None, store: Store, split: str) -> None:
    if ours is None:
        return
    trained, stored = ours.appearance, store.manifest.reading.appearance
    if trained.white_level and stored.white_level not in (None, trained.white_level):
        raise UserError(
            f"The weights were trained with {trained.white_level} as the white of 16-bit pictures, and this store has "
            f"{stored.white_level}. Pack the pictures into a new store with --white-level {trained.white_level}."
        )
    # ImageNet drops alpha and has a few such pictures, which tells nothing about its weights.
    transparency = {ours.had_transparency if trained.background else None, store.split(split).has_transparency}
    if trained.background != stored.background and True in transparency and False not in transparency:
        difference = (
            f"The weights were trained with {colour_name(trained.background)} as the background of transparent "
            f"pictures, and this store has {colour_name(stored.background)}."
        )
        remedy = f"the pictures into a new store with --background {colour_name(trained.background)}."
        if None not in transparency:
            raise UserError(f"{difference} Pack {remedy}")
        # One side does not say whether it has any, and a stray PNG among photographs changes nothing.
        log.warning("%s If many are transparent, the answers are wrong: pack %s", difference, remedy)
