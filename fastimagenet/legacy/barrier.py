"""Waiting, for as long as it takes, until every machine has its data. A process group would time out."""

import datetime
import platform
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from fastimagenet.distributed.ranks import local_rank, rank_and_host, restart_count
from fastimagenet.errors import LostPeerError, UserError

POLL_SECONDS = 0.2


@contextmanager
def all_machines_ready(prepare: Callable[[], None], timeout: int) -> Iterator[None]:
    """Run `prepare` on each machine's first rank, and wait for all. `timeout` only limits the time without a heartbeat.

    Stay inside this while the ranks work together, because the first rank may host their rendezvous store.
    """
    try:
        server, rank, size = next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=timeout)))
        store = dist.PrefixStore("fastimagenet/packing", server)
        if local_rank() == 0:
            _prepare_with_heartbeat(prepare, store)
        store.set(f"ready/{rank}", "")
        _wait(store, size, timeout)
    except dist.DistError:
        raise _lost() from None
    yield


def _prepare_with_heartbeat(prepare: Callable[[], None], store: dist.Store) -> None:
    done = threading.Event()

    def beat() -> None:
        with suppress(dist.DistError):  # the main thread finds out once it has finished, and its work is kept
            while not done.wait(POLL_SECONDS):
                store.add("beats", 1)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        prepare()
    except (UserError, OSError) as error:
        with suppress(dist.DistError):
            store.set(_failure_key(), f"{error} (on {platform.node()})".encode(errors="replace").decode())
        raise
    finally:
        done.set()
        heart.join()


def _wait(store: dist.Store, size: int, timeout: int) -> None:
    everyone = [f"ready/{rank}" for rank in range(size)]
    beats, heard = 0, time.monotonic()
    while not store.check(everyone):
        if store.check([_failure_key()]):
            raise UserError(store.get(_failure_key()).decode())
        if (now := store.add("beats", 0)) != beats:
            beats, heard = now, time.monotonic()
        elif time.monotonic() - heard > timeout:
            raise _lost()
        time.sleep(POLL_SECONDS)


def _failure_key() -> str:
    """Return a key that differs after each restart, since torchrun may keep its store."""
    return f"failure/{restart_count()}"


def _lost() -> LostPeerError:
    return LostPeerError(
        f"{rank_and_host()} lost the other ranks before training began. Look for an "
        "earlier error on another machine, or raise --timeout. The same command continues any packing."
    )
