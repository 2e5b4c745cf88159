"""How many GPUs a 2018 command line was written for, and whether this process is meant to be one of several."""

import logging
from argparse import Namespace

from fastimagenet.distributed.ranks import declared_world_size, is_later_task, under_torchrun
from fastimagenet.errors import UserError

LOGGED_RANKS = 8
_TORCHRUN = "torchrun --nproc-per-node GPUS -m fastimagenet legacy ..."

log = logging.getLogger(__name__)


def recipe_ranks(line: Namespace) -> int:
    """Return the recipe's `ranks`. The command outranks torchrun, so it keeps its global batch on other hardware."""
    started, written = declared_world_size(), line.world_size
    if written in (None, -1):  # the old default
        written = line.launcher.nproc_per_node and line.launcher.nproc_per_node * line.launcher.nnodes
    elif written < 1:
        raise UserError(f"--world-size cannot be {written}. Give the number of GPUs, on all machines together.")
    if written and started and written != started:
        log.warning(
            "The command is written for %d GPUs, and torchrun started %d processes. The global batch stays that of %d.",
            *(written, started, written),
        )
    if not written and not started:
        log.warning(
            "With neither torchrun nor --world-size, the global batch is that of %d GPUs, as in the logged runs. "
            "For that of one GPU, add --world-size 1.",
            LOGGED_RANKS,
        )
    return int(written or started or LOGGED_RANKS)


def refuse_separate_copies(line: Namespace) -> None:
    """Refuse a later rank that torchrun did not start. In 2018 it met the others at --dist-url; here it cannot."""
    if under_torchrun():
        return
    expects_others = line.distributed or line.dist_url or line.launcher.nproc_per_node
    numbered = any(str(number or 0) != "0" for number in (line.local_rank, line.launcher.node_rank))
    if numbered or (expects_others and is_later_task()):
        raise UserError(
            "This process is started as one of several, but not by torchrun, so it would train a separate copy. "
            f"Start them all with: {_TORCHRUN}"
        )
    if expects_others:
        log.warning(
            "torchrun did not start this process, so it meets no others and does all ranks' work on one device. "
            "Starting it again would train a separate copy. For several GPUs: %s",
            _TORCHRUN,
        )
