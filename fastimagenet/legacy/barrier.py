"""Waiting, for as long as it takes, until every machine has its data. A process group would time out."""

import datetime
import os
import platform
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from fastimagenet.distributed.ranks import local_rank, rank_and_host
from fastimagenet.errors import LostPeerError, UserError

POLL_SECONDS = 0.2


@contextmanager
def all_machines_ready(prepare: Callable[[], None], timeout: int) -> Iterator[None]:
    """Each machine's first rank runs `prepare`. `timeout` bounds only how long all of those may be silent.

    Stay inside while the ranks work together: the first may be the host of the board that they meet on.
    """
    try:
        server, rank, size = next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=timeout)))
        board = dist.PrefixStore("fastimagenet/packing", server)
        if local_rank() == 0:
            _prepare_in_view(prepare, board)
        board.set(f"ready/{rank}", "")
        _wait(board, size, timeout)
    except dist.DistError:
        raise _lost() from None
    yield


def _prepare_in_view(prepare: Callable[[], None], board: dist.Store) -> None:
    done = threading.Event()

    def beat() -> None:
        with suppress(dist.DistError):  # the main thread finds out once it has finished, and its work is kept
            while not done.wait(POLL_SECONDS):
                board.add("beats", 1)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        prepare()
    except (UserError, OSError) as error:
        with suppress(dist.DistError):
            board.set(_failure_key(), f"{error} (on {platform.node()})".encode(errors="replace").decode())
        raise
    finally:
        done.set()
        heart.join()


def _wait(board: dist.Store, size: int, timeout: int) -> None:
    everyone = [f"ready/{rank}" for rank in range(size)]
    beats, heard = 0, time.monotonic()
    while not board.check(everyone):
        if board.check([_failure_key()]):
            raise UserError(board.get(_failure_key()).decode())
        if (now := board.add("beats", 0)) != beats:
            beats, heard = now, time.monotonic()
        elif time.monotonic() - heard > timeout:
            raise _lost()
        time.sleep(POLL_SECONDS)


def _failure_key() -> str:
    """torchrun may keep the board over a restart."""
    return f"failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def _lost() -> LostPeerError:
    return LostPeerError(
        f"{rank_and_host()} lost the other ranks before training began. Look for an "
        "earlier error on another machine, or raise --timeout. The same command continues any packing."
    )
