"""The one scale for a set's 16-bit pictures. Prep looks for it only once it has met such a picture."""

import logging
from collections.abc import Mapping

from fastimagenet.data.sources.base import Source
from fastimagenet.data.store.appearance import Brightness, mostly_black, top_of_depth, white_level_for
from fastimagenet.data.store.decoding import brightness
from fastimagenet.data.store.workers import read_all
from fastimagenet.errors import UserError, some_of

Measured = Mapping[str, Brightness]  # by the picture's name

log = logging.getLogger(__name__)


class UnmeasuredError(Exception):
    """Packing has come to a 16-bit picture before the set was measured."""


def measure(source: Source, workers: int) -> Measured:
    """Return the brightness of each 16-bit picture, in all the splits."""
    log.info("This set has 16-bit pictures. Reading it once more, to put them all on one scale.")
    return {
        image.name + (f" in {image.archive}" if image.archive else ""): found
        for image, found in read_all(source.images(), workers, brightness, "measuring")
        if found
    }


def find_white_level(measured: Measured) -> int | None:
    if not measured:
        return None
    pictures = list(measured.values())
    level = white_level_for(pictures)
    if mostly_black(pictures, level):
        brightest = max(measured, key=lambda name: measured[name].shared)
        dark = max(each.shared for each in pictures if each.is_nearly_black(level))
        raise UserError(
            f"The 16-bit pictures do not fit one scale: {brightest} reaches {measured[brightest].highest}, and most "
            f"stay at or below {dark}, so they would be nearly black. Give --white-level {dark} to clip the brighter "
            f"ones, or --white-level {level} to keep the darker ones dark."
        )
    return level


def require_room(measured: Measured, level: int) -> None:
    """Refuse to add pictures that need more bits than the store's scale has."""
    if measured and (needed := white_level_for(list(measured.values()))) > top_of_depth(level):
        raise UserError(
            f"The store's 16-bit pictures are white at {level}, and this source's need {needed}. Pack both sources "
            f"into a new folder with --white-level {needed}, or give --white-level {level} to clip these."
        )


def tell_of_scale(measured: Measured, level: int) -> None:
    log.info("16-bit pictures are scaled so that %s is white; --white-level changes that.", level)
    if clipped := [name for name, each in measured.items() if each.is_clipped(level)]:
        log.warning("Values below 0 or above %s are clipped in %s.", level, some_of(clipped, 3))
    if dark := [name for name, each in measured.items() if each.is_nearly_black(level)]:
        log.warning("On that scale, these are nearly black: %s.", some_of(dark, 3))
