"""The features of a store's images, which all ranks compute together, and which the first keeps in a file.

A file is named by a digest of all that its features depend on. It holds their rows as fp32, and then a CRC-32.
"""

import hashlib
import logging
import os
import re
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock
import numpy as np
import torch
from isal import isal_zlib

from fastimagenet.data.loader.plans import ValidationPlanner
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.image_keys import image_keys
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError
from fastimagenet.inference.setup import FeatureReader, InferenceSetup
from fastimagenet.inference.validation import evaluating, tuning_if
from fastimagenet.models.layers import PRECISIONS
from fastimagenet.runs.inputs import short_digest
from fastimagenet.utils.files import writing_atomically

CACHE_BYTES = 20 * 10**9  # beside the features that are in use
RECENT_SECONDS = 3600  # another process may still need such a file
BATCHES_A_ROUND = 32  # between waits for the device and for the other ranks
SAMPLE = 8  # images whose features check a file, or half precision
MOST_ERROR = 0.1  # of a sample's features, as a share of how much they differ from image to image
_OUR_FILES = re.compile(r"(train|val)-[0-9a-f]{16}\.features(\.partial|\.lock)?")

log = logging.getLogger(__name__)


class Features(NamedTuple):
    rows: np.ndarray  # in the order of the planner's batches
    samples: np.ndarray  # the image of each row
    path: Path


class FeatureCache:
    """Every rank makes each call. `network_digest` stands for the weights and the code of the set-up's network."""

    def __init__(self, folder: Path, setup: InferenceSetup, network_digest: str, world: World) -> None:
        self._folder = folder
        self._setup = setup
        self._network_digest = network_digest
        self._world = world
        self._reader = FeatureReader(setup)
        self.dtype = setup.normalisation.dtype
        self._settings = [network_digest, repr(setup.preprocessing), str(self.dtype), setup.flip_average]

    def in_half_if_close(self, dtype: torch.dtype, pixels: torch.Tensor, features: torch.Tensor) -> "FeatureCache":
        """Return a cache that computes in `dtype` if that gives nearly a sample's `features`, or else this one."""
        try:
            half = FeatureCache(self._folder, self._setup.cast(dtype), self._network_digest, self._world)
            with tuning_if(False):
                is_close = _are_close(half._reader.read(pixels.to(dtype))[1], features)
        except Exception as error:  # a layer may have no such kernel, or not let itself be copied
            log.debug("The network fails in %s: %s", dtype, error)
            is_close = False
        return half if all(self._world.from_each(lambda: is_close)) else self

    def planner(self, images: StoredImages, rank: int = 0, ranks: int = 1) -> ValidationPlanner:
        setup = self._setup
        return ValidationPlanner(images, setup.trained.size, setup.batch, setup.rect, rank, ranks, setup.preprocessing)

    def sample(self, images: StoredImages) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the first few images as the network gets them, and their features. One rank may call this alone."""
        planner = self.planner(images)
        first = planner.batches[0]
        with (
            self._setup.running("read", SAMPLE, visible=False),
            self._setup.prefetching(images, [planner.plan(first._replace(samples=first.samples[:SAMPLE]))]) as batches,
            tuning_if(False),
        ):
            pixels = batches.take().images
            return pixels, self._reader.read(pixels)[1]

    def features(self, images: StoredImages) -> Features | None:
        """Return the features on the first rank, and None on the others."""
        world = self._world
        planner = self.planner(images, world.rank, world.size)
        samples = np.concatenate([batch.samples for batch in planner.all_batches])
        digest = hashlib.sha256(images.column.index.tobytes() + image_keys(images.store, images.split).best.tobytes())
        shapes = list(dict.fromkeys(batch.shape for batch in planner.all_batches))
        key = short_digest([self._settings, shapes, digest.hexdigest(), short_digest(samples.data)])
        if len(set(world.from_each(lambda: key))) > 1:
            raise UserError("The machines have different weights or stores. Give all of them the same.")
        path = self._folder / f"{images.split}-{key}.features"
        with ExitStack() as held:

            def is_there() -> bool:
                self._folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(f"{path}.lock"))  # a second probe waits, and then finds them
                return self._is_sound(path, images)

            if world.from_each(lambda: world.is_main and is_there())[0]:
                log.info("Reusing the features in %s.", path)
            else:
                precision = PRECISIONS[self.dtype]
                log.info("Computing the features of %s images in %s, into %s.", f"{len(images):,}", precision, path)
                with ExitStack() as writing:
                    file = writing.enter_context(writing_atomically(path)) if world.is_main else None
                    self._compute(planner, file, _crc_of_name(path))
            if not world.is_main:
                return None
            os.utime(path)
            return Features(_mapped(path)[:-1].reshape(len(images), -1), samples, path)

    def make_room(self, in_use: Collection[Path]) -> None:
        """Delete the files that were used longest ago."""
        others = [each for each in self._folder.iterdir() if _OUR_FILES.fullmatch(each.name) and each not in in_use]
        total = 0
        with suppress(OSError):  # another process may be doing the same
            for path in sorted(others, key=os.path.getmtime, reverse=True):
                total += path.stat().st_size
                if total > CACHE_BYTES and path.stat().st_mtime < time.time() - RECENT_SECONDS:
                    path.unlink()

    def _is_sound(self, path: Path, images: StoredImages) -> bool:
        """The sample shows what no digest of ours covers, such as a library that now computes something else."""
        if not path.exists():
            return False
        fresh = self.sample(images)[1]
        if path.stat().st_size == 4 * (len(images) * fresh.shape[1] + 1):
            numbers = _mapped(path)
            is_whole = isal_zlib.crc32(numbers[:-1], _crc_of_name(path)) == numbers[-1:].view("<u4")[0]
            kept = torch.tensor(numbers[: fresh.numel()], device=fresh.device).view_as(fresh)
            if is_whole and (agree if self.dtype == torch.float32 else _are_close)(kept, fresh):
                return True
        log.warning("%s is damaged or out of date, and is made again.", path)
        return False

    def _compute(self, planner: ValidationPlanner, file: BinaryIO | None, crc: int) -> None:
        setup = self._setup
        world = self._world
        with (
            setup.running("computed", len(planner.images), visible=world.is_main) as progress,
            setup.prefetching(planner.images, map(planner.plan, planner.batches), world.first_error) as prefetcher,
            evaluating(setup.network, planner),
        ):

            def compute(batches: int) -> list[np.ndarray]:
                features = [self._reader.read(prefetcher.take().images)[1] for _ in range(batches)]
                return [each.cpu().numpy() for each in features]

            each_round = BATCHES_A_ROUND if world.device.type == "cuda" else 1
            for start in range(0, len(planner.all_batches), each_round * world.size):
                own = planner.all_batches[start : start + each_round * world.size][world.rank :: world.size]
                shares = world.from_each(partial(compute, len(own)))
                for number in range(sum(map(len, shares))):
                    rows = np.ascontiguousarray(shares[number % world.size][number // world.size], "<f4")
                    _require_finite(rows, setup)
                    progress.advance(len(rows))
                    if file:
                        file.write(rows.data)
                        crc = isal_zlib.crc32(rows, crc)
        if file:
            file.write(crc.to_bytes(4, "little"))


def agree(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether they differ only as a network's rounding in `dtype` could make them. A GPU rounds fp32 to TF32."""
    share = {torch.bfloat16: 0.1, torch.float16: 0.02}.get(dtype, 0.01 if first.is_cuda else 1e-4)
    return bool((first - second).norm() <= share * second.norm())


def _are_close(features: torch.Tensor, reference: torch.Tensor) -> bool:
    """What all images share tells no classes apart, and may be most of the features."""
    return bool((features - reference).norm() <= MOST_ERROR * (reference - reference.mean(0)).norm())


def _require_finite(rows: np.ndarray, setup: InferenceSetup) -> None:
    if not np.isfinite(rows).all():
        remedy = "Add --precision fp32." if setup.normalisation.dtype == torch.float16 else "Use other weights."
        raise UserError(f"The network's features are NaN or infinite for some images. {remedy}")


def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, "<f4", "r"))


def _crc_of_name(path: Path) -> int:
    """A file's CRC starts from this, so that it is right under no other name."""
    return isal_zlib.crc32(path.name.encode())
