"""Cutting the global batch among however many processes there are."""

import math
from typing import NamedTuple

from fastimagenet.errors import UserError


class Shard(NamedTuple):
    """One forward and backward pass: what one of the recipe's ranks does in a step."""

    number: int  # the recipe's rank
    start: int  # in the global batch
    images: int
    weight: float  # its images over the mean shard's


def shards_per_process(ranks: int, processes: int) -> int:
    return math.ceil(ranks / processes)


def shards_of(process: int, processes: int, ranks: int, batch: int) -> list[Shard]:
    """The shards of one process. Where `processes` does not divide `ranks` they are more, and no larger."""
    each = shards_per_process(ranks, processes)
    count, total = each * processes, ranks * batch
    if count != ranks and total < 2 * count:
        raise UserError(
            f"A global batch of {total} is too small to share among {processes} processes. "
            f"Use a number that divides the recipe's {ranks} ranks, or --rescale."
        )
    shards = []
    for number in range(process * each, (process + 1) * each):
        start, stop = total * number // count, total * (number + 1) // count
        shards.append(Shard(number, start, stop - start, (stop - start) * count / total))
    return shards
