"""The packed copy of an unpacked DATA: where it lies, and making it once while the other ranks wait."""

import datetime
import logging
import os
import platform
import shlex
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import filelock
import torch.distributed as dist

from fastimagenet.data.prepare import pack
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.format import JOURNAL_NAME, MANIFEST_NAME, Manifest, Size, read_document, sorted_sizes
from fastimagenet.distributed.ranks import local_rank, rank_and_host, restart_count, under_torchrun
from fastimagenet.errors import LostPeerError, UserError
from fastimagenet.recipe import Recipe
from fastimagenet.runs.locate import absolute, find_store
from fastimagenet.storage import location_of, scratch_folder
from fastimagenet.utils.files import user_path

log = logging.getLogger(__name__)

Sizes = Mapping[str, Collection[Size]]  # by split
# `pack` has a queue too, but each process in that one lists every image again when its turn comes.
QUEUE_NAME = ".packing"
POLL_SECONDS = 0.2


@contextmanager
def packed(line: Namespace, recipe: Recipe, evaluating: bool = False) -> Iterator[str]:
    """Yield the store to read, once every machine has one. To evaluate, a store with any size will do."""
    sizes = {"val": {recipe.phases[-1].val_source}} if evaluating else recipe.stored_sizes()
    data = store = os.path.expanduser(line.data)
    if any(map(location_of(data).exists, (MANIFEST_NAME, JOURNAL_NAME))):
        if line.packed:
            log.warning("--packed has no effect: %s is packed already.", data)
        prepare = partial(_require_sizes, data, {} if evaluating else sizes)
    else:
        root = user_path(line.packed) if line.packed else place_of_copy(data, sizes)
        store = str(root)
        prepare = partial(_pack_once, data, root, sizes, [] if evaluating else [recipe])
    if under_torchrun():
        with _all_machines_ready(prepare, line.options.timeout):
            yield store
    else:
        prepare()
        yield store


def _require_sizes(data: str, sizes: Sizes) -> None:
    store = find_store(data)
    for split, wanted in sizes.items():
        for size in sorted_sizes(wanted):
            store.size_at_least(split, size, _prep_options(sizes))


def place_of_copy(data: str, sizes: Sizes) -> Path:
    """Return where to pack DATA: beside it, or in the scratch folder if that cannot be written."""
    beside = Path(f"{os.path.abspath(data)}-packed")
    elsewhere = scratch_folder("packed", location_of(data))
    if location_of(data).remote:
        return elsewhere
    if beside.exists():
        return beside if os.access(beside, os.W_OK) or _holds(beside, sizes) else elsewhere
    return beside if os.access(beside.parent, os.W_OK) and not elsewhere.exists() else elsewhere


def _pack_once(data: str, root: Path, sizes: Sizes, recipes: list[Recipe]) -> None:
    """Pack `sizes`, which are those of `recipes` or else for validation. Others that share `root` wait for it."""
    if _is_current(root, data, sizes):
        log.info("Reading the packed copy of %s in %s.", data, root)
        return
    command = f"fastimagenet prep resize-imagenet {shlex.join([data, str(root)])} {_prep_options(sizes)}"
    # A store that prep has made may hold validation images out of the training ones.
    if not (root / MANIFEST_NAME).exists() and (lacking := sorted(sizes.keys() - _splits_of(data, root))):
        holding_out = f", or hold some out with:\n  {command} --val-fraction 0.1" if lacking == ["val"] else "."
        raise UserError(f"{data} has no {lacking[0]} images. Give it train/ and validation/ folders{holding_out}")
    log.info("Packing %s into %s, for this run and later ones. --packed DIR chooses another place.", data, root)
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / QUEUE_NAME):
        try:
            if not _is_current(root, data, sizes):
                pack(data, root, val_sizes=sizes["val"], recipes=recipes)
        except UserError as error:
            raise UserError(
                f"{error}\n--packed DIR chooses another folder. To give options of prep, first run:\n  {command}"
            ) from None


def _splits_of(data: str, root: Path) -> set[str]:
    source = open_source(data, store=root)
    return {"val"} if source.for_validation else set(source.survey())


def _holds(root: Path, sizes: Sizes) -> bool:
    manifest = read_document(root / MANIFEST_NAME, Manifest)
    return manifest is not None and all(
        split in manifest.splits and set(wanted) <= set(manifest.splits[split].sizes) for split, wanted in sizes.items()
    )


def _is_current(root: Path, data: str, sizes: Sizes) -> bool:
    """Return whether the copy is up to date, judging by folders' times and without listing every image."""
    manifest = read_document(root / MANIFEST_NAME, Manifest)
    if manifest is None or not _holds(root, sizes):
        return False
    packed_at = (root / MANIFEST_NAME).stat().st_mtime
    if absolute(manifest.source) == absolute(data) and (
        location_of(data).remote or _last_change(Path(data), root) <= packed_at
    ):
        return True
    if read_only := not os.access(root, os.W_OK):
        log.warning("%s may differ from %s, and is read-only, so it is used without being compared.", root, data)
    return read_only


def _last_change(data: Path, root: Path) -> float:
    """Return when a split's or class's folder last changed, which adding or removing an image does."""
    splits = [each for each in data.glob("*/") if each.resolve() != root.resolve()]
    folders = [*splits, *(each for split in splits for each in split.glob("*/"))]
    return max(each.stat().st_mtime for each in folders or [data])


def _prep_options(sizes: Sizes) -> str:
    both = set(sizes.get("train", ()))
    listed = {"--sizes": both, "--val-sizes": set(sizes["val"]) - both}
    return " ".join(f"{flag} {','.join(map(str, sorted_sizes(each)))}" for flag, each in listed.items() if each)


@contextmanager
def _all_machines_ready(prepare: Callable[[], None], timeout: int) -> Iterator[None]:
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
    beats = 0
    heard = time.monotonic()
    while not store.check(everyone):
        if store.check([_failure_key()]):
            raise UserError(store.get(_failure_key()).decode())
        if (now := store.add("beats", 0)) != beats:
            beats = now
            heard = time.monotonic()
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
