"""Making pixels on the GPU, for `--loader device`, `resident` and `auto`.

One kernel unpacks, resizes, flips and normalises a batch. It reads either a whole stored size that is held in the GPU's
memory (the resident path), or a copy of the regions that the batch's crops cover (the device path). Both give the same
pixels, so free memory never changes a run's result. Those pixels are compared with the CPU's before they are used.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.filesize import decimal

from fastimagenet.data.loader.plans import Plan, TrainingPlanner
from fastimagenet.data.loader.renderer import Finish, FirstError, PhaseGroup, Renderer, grey_levels_between
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import Normaliser, Transfer
from fastimagenet.data.pixels.blocks import BLOCK_BYTES, LEVELS_AT, SHADES_AT, SIDE, TINT_AT, TINT_BITS, TOP_LEVEL
from fastimagenet.data.pixels.crops import (
    BILINEAR,
    BLOCKS,
    DOWN_FIRST,
    HEIGHT,
    JPEG,
    LEFT,
    RAW,
    TOP,
    WIDTH,
    Layout,
    copy_regions,
    covering_units,
    find_methods,
)
from fastimagenet.data.pixels.pages import request_pages
from fastimagenet.data.pixels.resize import EDGE_SLACK
from fastimagenet.errors import UserError, first_line
from fastimagenet.options import RendererName

MEMORY_SHARE = 0.8  # of the free memory, that `resident` takes where nothing is known of the network
UPLOAD_BYTES = 16 << 20  # at a time, since uploads share the batches' stream and must not hold one up
TRIAL_IMAGES = 16
TRIAL_SIZE = 64

log = logging.getLogger(__name__)


class HeldImages(NamedTuple):
    """A size's images back to back on the device, so that a subset takes only its own share of the memory."""

    stored: torch.Tensor
    offsets: np.ndarray


class GpuRenderer(Renderer):
    """`device` holds no images, and `resident` those that fit. `auto` is `resident` within the room that it is given.

    `auto` also leaves JPEGs to the CPU, since decoding is most of their cost, and all images if the kernel is at fault.
    """

    def __init__(self, transfer: Transfer, workers: int, name: RendererName) -> None:
        super().__init__(transfer, workers)
        self.may_hold = name != "device"
        self._name = name
        self._agrees = False  # with the CPU
        self._resize_windows: Callable[..., None] = (
            _resize_with_triton if transfer.device.type == "cuda" else resize_windows
        )
        self._cache = ImageCache(transfer)

    def start(self, plan: Plan, normaliser: Normaliser | None = None) -> Finish:
        if held := self._cache.held.get(plan.images.name):
            render = self._start_held(plan, normaliser, held)
        elif self._on_device(plan.images):
            render = self._start_copied(plan, normaliser)
        else:
            render = super().start(plan, normaliser)

        def finish() -> torch.Tensor:
            # A batch without a place is only a trial, such as the timing of a later phase.
            if plan.place:
                self._cache.reach(plan.images)
            return render()

        return finish

    def prepare(
        self, groups: Sequence[PhaseGroup], normaliser: Normaliser | None, room: int | None, first_error: FirstError
    ) -> None:
        def kernel_fault() -> str | None:
            sources = {images.name: images for group in groups for images in group.sources}.values()
            wanted = (images for images in sources if self._name != "auto" or images.layout != JPEG)
            faults = (pixel_fault(images, self._start_copied, self.transfer, normaliser) for images in wanted)
            return first_error(next(filter(None, faults), None))

        def upload_fault(images: StoredImages, held: HeldImages) -> str | None:
            return pixel_fault(images, partial(self._start_held, held=held), self.transfer, normaliser)

        if self._name == "auto":
            if fault := kernel_fault():  # plain torch would be slower than the CPU
                return log.warning("The CPU makes all the pixels, because %s.", fault)
            log.info("The GPU's pixels agree with the CPU's to within rounding.")
            self._agrees = True
            # Training begins on copies, and so waits for no upload.
            return self._cache.fill(groups, room or 0, upload_fault)
        if self.transfer.device.type == "cuda" and (fault := kernel_fault()):
            self._resize_windows = resize_windows
            if lasting := kernel_fault():
                raise UserError(f"This loader cannot be used here, because {lasting}. Use --loader cpu.")
            log.warning("Resizing with plain torch, which is slower, because %s.", fault)
        if self._name == "resident":
            room = int(MEMORY_SHARE * self.transfer.free_bytes()) if room is None else room
            self._cache.fill(groups, room, upload_fault)
            for number, group in enumerate(groups):
                for images in group.sources:
                    if images.layout != JPEG and not self._cache.will_hold(images, number):
                        log.warning(
                            "%s takes %s, and %s has room for %s in all, so each batch's crops are copied to it.",
                            *(images, decimal(images.column.nbytes), self.transfer.device, decimal(room)),
                        )
            self._cache.wait()

    def path_of(self, images: StoredImages, group: int) -> RendererName:
        if self._cache.will_hold(images, group):
            return "resident"
        return "device" if self._on_device(images) else "cpu"

    def holds(self, images: StoredImages) -> bool:
        return images.name in self._cache.held

    def close(self, wait: bool) -> None:
        super().close(wait)
        self._cache.close(wait)

    def _on_device(self, images: StoredImages) -> bool:
        return self._name != "auto" or (self._agrees and images.layout != JPEG)

    def _start_copied(self, plan: Plan, normaliser: Normaliser | None) -> Finish:
        regions = plan.regions()
        data = plan.images.column.data
        layout = plan.images.layout
        side, unit_bytes = copied_as = RAW if layout == JPEG else layout
        units = covering_units(regions, side)
        strides = unit_bytes * units[:, WIDTH]
        stops = np.cumsum(units[:, HEIGHT] * strides)
        starts = stops - units[:, HEIGHT] * strides
        staged = self.transfer.host_buffer((int(stops[-1]),))
        out = staged.numpy()
        wait = self._in_parts(
            plan, lambda part: copy_regions(data, plan.records[part], layout, units[part], starts[part], out)
        )

        def finish() -> torch.Tensor:
            wait()
            table = window_table(plan, regions, starts, strides, side)
            return self._resize(self.transfer.upload(staged), copied_as, plan, table, normaliser)

        return finish

    def _start_held(self, plan: Plan, normaliser: Normaliser | None, held: HeldImages) -> Finish:
        def finish() -> torch.Tensor:
            regions = plan.regions()
            strides = plan.row_bytes()
            side, unit_bytes = plan.images.layout
            within = regions[:, TOP] // side * strides + regions[:, LEFT] // side * unit_bytes
            table = window_table(plan, regions, held.offsets[plan.samples] + within, strides, side)
            return self._resize(held.stored, plan.images.layout, plan, table, normaliser)

        return finish

    def _resize(
        self, stored: torch.Tensor, layout: Layout, plan: Plan, table: torch.Tensor, normaliser: Normaliser | None
    ) -> torch.Tensor:
        out = self.transfer.device_buffer((len(plan), *plan.shape, 3), normaliser.dtype if normaliser else torch.uint8)
        self._resize_windows(stored, layout, self.transfer.upload(table), normaliser and normaliser.affine, out)
        return out


class ImageCache:
    """The stored sizes that the device holds: the current phases', and the next ones' if they fit too.

    It uploads in a thread of its own, while batches go on.
    """

    def __init__(self, transfer: Transfer) -> None:
        self.held: dict[str, HeldImages] = {}
        self._transfer = transfer
        self._groups: Sequence[PhaseGroup] = ()
        self._current = 0
        self._chosen: list[dict[str, StoredImages]] = []  # for each group
        self._wanted: dict[str, StoredImages] = {}
        self._thread = ThreadPoolExecutor(1, "fastimagenet-upload")
        self._uploads: list[Future[None]] = []

    def fill(
        self, groups: Sequence[PhaseGroup], room: int, fault_of: Callable[[StoredImages, HeldImages], str | None]
    ) -> None:
        """Begin to upload. It never takes more than `room` bytes, nor uses an upload that `fault_of` objects to."""
        self._groups = groups
        self._room = room
        self._fault_of = fault_of
        self._chosen = [self._fitting(group.sources) for group in groups]
        self._begin(0)

    def wait(self) -> None:
        """Wait until the first group's images are in place."""
        self._uploads[0].result()

    def will_hold(self, images: StoredImages, group: int) -> bool:
        return bool(self._chosen) and images.name in self._chosen[group]

    def reach(self, images: StoredImages) -> None:
        """Say that a batch of `images` is being finished, so that earlier groups are over."""
        while self._uploads and self._uploads[0].done():
            self._uploads.pop(0).result()  # raises what went wrong in the thread
        for number in range(self._current, len(self._groups)):
            if any(each.name == images.name for each in self._groups[number].sources):
                if number > self._current:
                    self._begin(number)
                return

    def close(self, wait: bool) -> None:
        self._wanted = {}
        self._thread.shutdown(wait, cancel_futures=True)
        self.held = {}

    def _fitting(self, sources: Iterable[StoredImages]) -> dict[str, StoredImages]:
        """Return those of `sources` that fit in the room together, preferring the earlier."""
        chosen = {}
        left = self._room
        for images in sources:
            if images.layout != JPEG and images.name not in chosen and (nbytes := images.column.nbytes) <= left:
                chosen[images.name] = images
                left -= nbytes
        return chosen

    def _begin(self, group: int) -> None:
        self._current = group
        near = self._chosen[group : group + 2]
        self._wanted = self._fitting(images for chosen in near for images in chosen.values())
        self._uploads += [self._thread.submit(self._hold, list(each.values())) for each in (near[0], self._wanted)]

    def _hold(self, sources: list[StoredImages]) -> None:
        with self._transfer.side_stream():
            if self.held.keys() - self._wanted.keys():
                self.held = {name: held for name, held in self.held.items() if name in self._wanted}
                self._transfer.return_freed_memory()
            for images in sources:
                if images.name in self._wanted and images.name not in self.held and not self._try_to_hold(images):
                    self._wanted.pop(images.name, None)
                    self._transfer.return_freed_memory()

    def _try_to_hold(self, images: StoredImages) -> bool:
        try:
            held = self._upload(images)
        except torch.OutOfMemoryError:
            log.warning("%s no longer fits on %s, so each batch's crops are copied.", images, self._transfer.device)
            return False
        if held and (fault := self._fault_of(images, held)):
            log.warning("Copying each batch's crops instead of holding the images, because %s.", fault)
        elif held:
            self.held[images.name] = held
        return images.name in self.held

    def _upload(self, images: StoredImages) -> HeldImages | None:
        """Return None if `images` stop being wanted on the way."""
        data = images.column.data
        index = images.column.index
        ends = np.cumsum(index["length"], dtype=np.int64)
        held = HeldImages(self._transfer.lasting_buffer(int(ends[-1])), ends - index["length"])
        edges = [0, *(np.flatnonzero(np.diff(held.offsets // UPLOAD_BYTES)) + 1).tolist(), len(index)]
        copied = None
        for first, stop in pairwise(edges):
            if images.name not in self._wanted:
                return None
            records = index[first:stop].copy()
            starts = records["offset"].astype(np.int64)
            request_pages(data, starts, starts + records["length"])
            whole = np.column_stack([np.zeros((len(records), 2), np.int64), records["height"], records["width"]])
            units = covering_units(whole, images.layout[0])
            # From the copied records, whose lengths the kernel checks, in case the index changes on the disk.
            places = np.cumsum(records["length"], dtype=np.int64)
            staged = self._transfer.host_buffer((int(places[-1]),))
            failed = copy_regions(data, records, images.layout, units, places - records["length"], staged.numpy())
            if failed >= 0:
                raise images.damaged(first + failed)
            images.confirm(np.arange(first, stop))
            if copied:
                copied.synchronize()  # or pinned pieces could pile up
            held.stored[held.offsets[first] :][: len(staged)].copy_(staged, non_blocking=True)
            copied = self._transfer.ready_event()
        return held


def pixel_fault(
    images: StoredImages,
    start: Callable[[Plan, Normaliser | None], Finish],
    transfer: Transfer,
    normaliser: Normaliser | None,
) -> str | None:
    """Render trial crops by `start` and on the CPU, and say how they differ."""
    on_cpu = Renderer(Transfer(torch.device("cpu")), 1)
    try:
        expected = {plan: on_cpu.start(plan)() for plan in _trial_plans(images)}
    finally:
        on_cpu.close(wait=True)
    with transfer.side_stream():
        for plan, true in expected.items():
            try:
                pixels = start(plan, None)()
                errors = grey_levels_between(pixels, true)
                normalised = not normaliser or _agree(start(plan, normaliser)().cpu(), normaliser(pixels).cpu())
            except UserError:
                raise
            except Exception as failure:  # whatever importing Triton or building the kernel raises
                return f"the GPU's kernel failed on {images}: {first_line(failure)}"
            # Bicubic is rounded twice, and its second pass can magnify what the first rounded the other way.
            if (errors > 1 + plan.crops["bicubic"]).any():
                return f"the GPU's crops of {images} differ from the CPU's by up to {errors.max()} grey levels"
            if not normalised:
                return f"the GPU's kernel normalises {images} wrongly"
    return None


def _trial_plans(images: StoredImages) -> list[Plan]:
    """Return crops with each filter, of images from the first to the last, which has the largest offset.

    One plan has random crops. The other's lie between pixels and have black bars, and some are squashed.
    """
    numbers = np.arange(TRIAL_IMAGES)
    samples = np.linspace(0, len(images) - 1, TRIAL_IMAGES).astype(np.intp)
    plan = TrainingPlanner(images, TRIAL_SIZE, min_scale=0.08, seed=0).crop(samples, epoch=0, start=0)
    wider = plan.crops.copy()
    plan.crops["bicubic"] = numbers % 2 == 1
    wider["bicubic"] = numbers % 2 == 0
    wider["confined"] = False
    for origin, side in (("top", "height"), ("left", "width")):
        wider[origin] = -0.1 * plan.records[side]
        wider[side] = 1.2 * plan.records[side]
    wider["width"][numbers % 4 < 2] /= 3
    return [plan, replace(plan, crops=wider, shape=(TRIAL_SIZE, TRIAL_SIZE * 3 // 2))]


def _agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    rounding = 2 * torch.finfo(expected.dtype).eps
    return torch.allclose(actual.double(), expected.double(), rtol=rounding, atol=1e-4)


def window_table(plan: Plan, regions: np.ndarray, starts: np.ndarray, strides: np.ndarray, side: int) -> torch.Tensor:
    """Return the kernel's input: a row for each crop, whose region is covered by units of `side` pixels.

    The first of those units is at byte `starts` of a buffer, and their rows are `strides` bytes apart. The columns are
    the start and the stride; then, down and across, where the region begins and ends, the crop's origin, and the source
    pixels to an output pixel; and last the method of resizing. Positions count from the first unit. A flipped crop
    steps backwards from its right edge.
    """
    crops = plan.crops
    height, width = plan.shape
    top = regions[:, TOP] % side
    left = regions[:, LEFT] % side
    down = (top, top + regions[:, HEIGHT], crops["top"] - (regions[:, TOP] - top), crops["height"] / height)
    origin = crops["left"] - (regions[:, LEFT] - left) + crops["flip"] * crops["width"]
    across = (left, left + regions[:, WIDTH], origin, np.where(crops["flip"], -1, 1) * crops["width"] / width)
    methods = find_methods(plan.records, crops, plan.shape)
    # float64 holds every byte offset exactly.
    return torch.from_numpy(np.stack([starts, strides, *down, *across, methods], axis=1, dtype=np.float64))


def _resize_with_triton(*arguments: Any) -> None:
    from fastimagenet.data.loader import resize_triton  # not every machine has Triton

    resize_triton.resize_windows(*arguments)


def resize_windows(
    stored: torch.Tensor, layout: Layout, table: torch.Tensor, affine: torch.Tensor | None, out: torch.Tensor
) -> None:
    """Fill `out`, N x H x W x 3, from the flat bytes `stored`. This is the Triton kernel's reference, in plain torch.

    `affine` holds a shift and then a scale for each channel. Without it, `out` gets bytes.
    """
    levels = torch.empty(out.shape, device=out.device)
    unpack = _from_blocks if layout == BLOCKS else _from_raw
    on_host = table.cpu()
    methods = on_host[:, 10]
    # The most source pixels that an output pixel needs, down and across.
    support = torch.where(methods == BILINEAR, 2, 4)
    taps = [math.ceil((support * on_host[:, step].abs().clamp(min=1)).max()) for step in (5, 9)]
    for method in methods.unique().tolist():
        (chosen,) = torch.where(methods == method)
        own = table[chosen]
        bicubic = method != BILINEAR
        rows = [each[:, :, None, None] for each in _taps(own[:, 2:6], out.shape[1], taps[0], bicubic)]
        columns = [each[:, None, :, None] for each in _taps(own[:, 6:10], out.shape[2], taps[1], bicubic)]
        down, across = ([*zip(places.unbind(4), weights.unbind(4), strict=True)] for places, weights in (rows, columns))
        starts, strides = own[:, :2, None, None, None].long().unbind(1)
        read = partial(unpack, stored, starts, strides)
        total = levels.new_full((len(own), *out.shape[1:]), 0.5)
        if method == BILINEAR:
            for (row, row_weight), (column, column_weight) in product(down, across):
                total.addcmul_(row_weight * column_weight, read(row, column))
        else:
            first, second = (down, across) if method == DOWN_FIRST else (across, down)
            for outer, outer_weight in second:
                line = torch.full_like(total, 0.5)
                for inner, weight in first:
                    line.addcmul_(weight, read(inner, outer) if method == DOWN_FIRST else read(outer, inner))
                total.addcmul_(outer_weight, line.floor_().clamp_(0, 255))  # Pillow keeps bytes between its passes
        levels[chosen] = total.floor_().clamp_(0, 255)
    out.copy_(levels if affine is None else torch.addcmul(affine[0], levels, affine[1]))


def _taps(axis: torch.Tensor, count: int, taps: int, bicubic: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The source pixels of each output pixel along one axis, and their weights: both N x `count` x `taps`."""
    low, high, origin, step = axis[:, :, None, None].unbind(1)
    spread = step.abs().clamp(min=1)
    centre = origin + (torch.arange(count, device=axis.device)[:, None] + 0.5) * step
    source = (centre - (1 + bicubic) * spread + 0.5).floor() + torch.arange(taps, device=axis.device)
    usable = (source >= low) & (source < high) & (centre + EDGE_SLACK >= low) & (centre - EDGE_SLACK <= high)
    distance = (source + 0.5 - centre).abs()
    weights = (_cubic(distance / spread) if bicubic else (spread - distance).clamp(min=0)) * usable
    return (source * usable).long(), (weights / weights.sum(2, keepdim=True).clamp(min=1e-9)).float()


def _cubic(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2).clamp(max=0) ** 2)


def _bytes_at(stored: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return stored[places.clamp(0, len(stored) - 1)].int()


def _from_raw(
    stored: torch.Tensor, starts: torch.Tensor, strides: torch.Tensor, row: torch.Tensor, column: torch.Tensor
) -> torch.Tensor:
    return _bytes_at(stored, starts + strides * row + (3 * column + torch.arange(3, device=stored.device)))


def _from_blocks(
    stored: torch.Tensor, starts: torch.Tensor, strides: torch.Tensor, row: torch.Tensor, column: torch.Tensor
) -> torch.Tensor:
    block = starts + strides * (row // SIDE) + BLOCK_BYTES * (column // SIDE)
    y = row % SIDE
    x = column % SIDE
    channel = torch.arange(3, device=stored.device)
    low = _bytes_at(stored, block + channel)
    high = _bytes_at(stored, block + 3 + channel)
    level = _bytes_at(stored, block + LEVELS_AT + 4 * y + x // 2) >> x % 2 * 4 & 15
    shade = _bytes_at(stored, block + SHADES_AT + y // 2) >> x // 2 * 2 & 3
    tints = _bytes_at(stored, block + TINT_AT) | _bytes_at(stored, block + TINT_AT + 1) << 8
    tint = ((tints >> TINT_BITS * channel & 31) ^ 16) - 16
    total = low * (TOP_LEVEL - level) + high * level + (4 * shade - 6) * tint * tint.abs()
    return ((total + 7) // TOP_LEVEL).clamp(0, 255)
