"""The CPU only decodes or copies each crop's region; the device unpacks, resizes, flips and normalises it.

This is the twin of the Triton kernel in windows_triton.py, which does the same in one pass.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from rich.filesize import decimal

from fastimagenet.data.loader import fallback
from fastimagenet.data.loader.fallback import kernel_or_twin
from fastimagenet.data.loader.normalise import Normaliser
from fastimagenet.data.loader.plans import Plan, TrainingPlanner
from fastimagenet.data.loader.renderer import CpuRenderer, Finish, Renderer, Setting, Stage
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import Transfer
from fastimagenet.data.pixels.blocks import BLOCK_BYTES, LEVELS_AT, SHADES_AT, SIDE, TINT_AT, TINT_BITS, TOP_LEVEL
from fastimagenet.data.pixels.crops import (
    ACROSS_FIRST,
    BILINEAR,
    DOWN_FIRST,
    HEIGHT,
    LEFT,
    TOP,
    WIDTH,
    copy_regions,
    covering_units,
    find_methods,
)
from fastimagenet.data.pixels.layouts import BLOCKS, JPEG, RAW, Layout
from fastimagenet.data.pixels.pages import request_pages
from fastimagenet.data.pixels.resize import EDGE_SLACK
from fastimagenet.errors import UserError, first_line
from fastimagenet.options import RendererName

log = logging.getLogger(__name__)


def window_table(plan: Plan, regions: np.ndarray, starts: np.ndarray, strides: np.ndarray, side: int) -> torch.Tensor:
    """Return a row for each crop, whose region is covered by units of `side` pixels.

    The first of those units is at byte `starts` of a buffer, and their rows are `strides` bytes apart. The columns are
    the start and the stride; then, down and across, where the region begins and ends, the crop's origin, and the source
    pixels to an output pixel; and last the method of resizing. Positions count from the first unit. A flipped crop
    steps backwards from its right edge.
    """
    crops = plan.crops
    (height, width) = plan.shape
    top, left = regions[:, TOP] % side, regions[:, LEFT] % side
    down = (top, top + regions[:, HEIGHT], crops["top"] - (regions[:, TOP] - top), crops["height"] / height)
    origin = crops["left"] - (regions[:, LEFT] - left) + crops["flip"] * crops["width"]
    across = (left, left + regions[:, WIDTH], origin, np.where(crops["flip"], -1, 1) * crops["width"] / width)
    methods = find_methods(plan.records, crops, plan.shape)
    # float64 holds every byte offset exactly.
    return torch.from_numpy(np.stack([starts, strides, *down, *across, methods], axis=1, dtype=np.float64))


def most_taps(plan: Plan) -> tuple[int, int]:
    """Return the most source pixels that an output pixel needs, down and across."""
    crops = plan.crops
    (height, width) = plan.shape
    support = np.where(crops["bicubic"], 4, 2)
    down, across = (support * np.maximum(scale, 1) for scale in (crops["height"] / height, crops["width"] / width))
    return math.ceil(down.max()), math.ceil(across.max())


def resize_windows(
    stored: torch.Tensor,
    layout: Layout,
    table: torch.Tensor,
    taps: tuple[int, int],
    affine: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Fill `out`, N x H x W x 3, from the flat bytes `stored`. No pixel needs more than `taps`, down and across.

    `affine` holds a shift and then a scale for each channel. Without it, `out` gets bytes.
    """
    levels = torch.empty(out.shape, device=out.device)
    unpack = _from_blocks if layout == BLOCKS else _from_raw
    methods = table.cpu()[:, 10]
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


TRIAL_IMAGES = 16
TRIAL_SIZE = 64


def pixel_fault(
    images: StoredImages,
    start: Callable[[Plan, Normaliser | None], Finish],
    transfer: Transfer,
    normaliser: Normaliser | None,
) -> str | None:
    """Render trial crops by `start` and by the CPU path, and say how they differ."""
    on_cpu = CpuRenderer(Transfer(torch.device("cpu")), 1)
    try:
        expected = {plan: on_cpu.start(plan)() for plan in _trial_plans(images)}
    finally:
        on_cpu.close(wait=True)
    with transfer.side_stream():
        for plan, true in expected.items():
            try:
                pixels = start(plan, None)()
                errors = np.array([*map(fallback.grey_levels_between, pixels.cpu(), true)])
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


# Uploads share the batches' stream, so each piece is small enough not to hold a batch up.
UPLOAD_BYTES = 16 << 20


class Held(NamedTuple):
    """A size's images back to back, so that a subset takes only its own share of the memory."""

    stored: torch.Tensor
    offsets: np.ndarray


class Holder:
    """Uploads in a thread of its own, while batches go on."""

    def __init__(
        self, transfer: Transfer, stages: Sequence[Stage], room: int, approve: Callable[[StoredImages, Held], bool]
    ) -> None:
        """It never takes more than `room` bytes, and gives out an upload only once `approve` has accepted it."""
        self._transfer = transfer
        self._stages = stages
        self._room = room
        self._approve = approve
        self._chosen = [self._fitting(stage.sources) for stage in stages]
        self._held: dict[str, Held] = {}
        self._wanted: dict[str, StoredImages] = {}
        self._thread = ThreadPoolExecutor(1, "fastimagenet-upload")
        self._uploads: list[Future[None]] = []
        self._begin(0)

    def will_hold(self, stage: int, images: StoredImages) -> bool:
        return images.name in self._chosen[stage]

    def get(self, images: StoredImages) -> Held | None:
        return self._held.get(images.name)

    def reach(self, images: StoredImages) -> None:
        """Say that a batch of `images` is being finished, so that earlier stages are over."""
        while self._uploads and self._uploads[0].done():
            self._uploads.pop(0).result()  # raises what went wrong in the thread
        for number in range(self._stage, len(self._stages)):
            if any(each.name == images.name for each in self._stages[number].sources):
                if number > self._stage:
                    self._begin(number)
                return

    def wait(self) -> None:
        """Wait until the current stage's images are in place."""
        self._current_is_held.result()

    def close(self, wait: bool) -> None:
        self._wanted = {}
        self._thread.shutdown(wait, cancel_futures=True)
        self._held = {}

    def _fitting(self, sources: Iterable[StoredImages]) -> dict[str, StoredImages]:
        """Return those of `sources` that fit in the room together, preferring the earlier."""
        chosen = {}
        left = self._room
        for images in sources:
            if images.layout != JPEG and images.name not in chosen and (nbytes := images.column.nbytes) <= left:
                chosen[images.name] = images
                left = left - nbytes
        return chosen

    def _begin(self, stage: int) -> None:
        self._stage = stage
        current = self._chosen[stage]
        self._wanted = self._fitting(images for chosen in self._chosen[stage : stage + 2] for images in chosen.values())
        self._current_is_held = self._thread.submit(self._hold, list(current.values()))
        self._uploads += [self._current_is_held, self._thread.submit(self._hold, list(self._wanted.values()))]

    def _free_unwanted(self) -> None:
        if self._held.keys() - self._wanted.keys():
            self._held = {name: held for name, held in self._held.items() if name in self._wanted}
            self._transfer.return_freed_memory()

    def _hold(self, sources: list[StoredImages]) -> None:
        with self._transfer.side_stream():
            self._free_unwanted()
            for images in sources:
                if not self.get(images) and not self._try_to_hold(images):
                    self._wanted.pop(images.name, None)
                    self._transfer.return_freed_memory()

    def _try_to_hold(self, images: StoredImages) -> bool:
        try:
            held = self._upload(images) if images.name in self._wanted else None
        except torch.OutOfMemoryError:
            log.warning("%s no longer fits on %s, so each batch's crops are copied.", images, self._transfer.device)
            return False
        if not (held and self._approve(images, held)):
            return False
        self._held[images.name] = held
        return True

    def _upload(self, images: StoredImages) -> Held | None:
        """Return None if `images` stop being wanted on the way."""
        data = images.column.data
        index = images.column.index
        copied = None
        ends = np.cumsum(index["length"], dtype=np.int64)
        held = Held(self._transfer.lasting_buffer(int(ends[-1])), ends - index["length"])
        edges = [0, *(np.flatnonzero(np.diff(held.offsets // UPLOAD_BYTES)) + 1).tolist(), len(index)]
        for first, stop in pairwise(edges):
            if images.name not in self._wanted:
                return None
            records = index[first:stop].copy()
            begin = held.offsets[first]
            starts = records["offset"].astype(np.int64)
            request_pages(data, starts, starts + records["length"])
            whole = np.column_stack([np.zeros((len(records), 2), np.int64), records["height"], records["width"]])
            staged = self._transfer.host_buffer((int(records["length"].sum()),))
            units = covering_units(whole, images.layout[0])
            places = np.cumsum(records["length"], dtype=np.int64)
            failed = copy_regions(data, records, images.layout, units, places - records["length"], staged.numpy())
            if failed >= 0:
                raise images.damaged(first + failed)
            images.confirm(np.arange(first, stop))
            self._transfer.wait_for(copied)  # or pinned pieces could pile up
            held.stored[begin : begin + len(staged)].copy_(staged, non_blocking=True)
            copied = self._transfer.ready_event()
        return held


def resizer_for_gpu(device: torch.device) -> Callable[..., None]:
    def import_kernel() -> Callable[..., None]:
        from fastimagenet.data.loader import resize_triton

        return resize_triton.resize_windows

    def trial(resize: Callable[..., None], pixels: torch.Tensor) -> torch.Tensor:
        side = pixels.shape[1]
        methods = (BILINEAR, ACROSS_FIRST, DOWN_FIRST)
        out = pixels.new_empty(len(methods), 16, 16, 3)
        rows = [[0, 3 * side, *[0, side, 0, side / 16] * 2, method] for method in methods]
        taps = 4 * side // 16
        resize(pixels.flatten(), RAW, torch.tensor(rows, dtype=torch.float64, device=device), (taps, taps), None, out)
        return out

    return kernel_or_twin(import_kernel, resize_windows, trial, device, "Resizing")


class DeviceRenderer(Renderer):
    @cached_property
    def _resize_windows(self) -> Callable[..., None]:
        device = self.transfer.device
        return resizer_for_gpu(device) if device.type == "cuda" else resize_windows

    def prepare(self, setting: Setting) -> None:
        if self.transfer.device.type == "cuda" and (fault := self._first_fault(setting, lambda _: True)):
            raise UserError(f"This loader cannot be used here, because {fault}. Use --loader cpu.")

    def path_of(self, images: StoredImages, stage: int) -> RendererName:
        return "device"

    def start(self, plan: Plan, normaliser: Normaliser | None = None) -> Finish:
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

    def _first_fault(self, setting: Setting, on_device: Callable[[StoredImages], bool]) -> str | None:
        """Return how the device's pixels differ from the CPU's, on any rank."""
        sources = {images.name: images for stage in setting.stages for images in stage.sources}.values()
        start = partial(DeviceRenderer.start, self)
        faults = (pixel_fault(each, start, self.transfer, setting.normaliser) for each in filter(on_device, sources))
        return setting.first_error(next(filter(None, faults), None))

    def _resize(
        self, stored: torch.Tensor, layout: Layout, plan: Plan, table: torch.Tensor, normaliser: Normaliser | None
    ) -> torch.Tensor:
        dtype, affine = (normaliser.dtype, normaliser.affine) if normaliser else (torch.uint8, None)
        out = self.transfer.device_buffer((len(plan), *plan.shape, 3), dtype)
        self._resize_windows(stored, layout, self.transfer.upload(table), most_taps(plan), affine, out)
        return out


# Of the free memory, where nothing is known of the network.
MEMORY_SHARE = 0.8


class ResidentRenderer(DeviceRenderer):
    """A size that is JPEG, does not fit or is still being uploaded takes `DeviceRenderer`'s path to the same pixels."""

    may_hold = True
    _holder: Holder | None = None

    def check(self, sources: Sequence[StoredImages]) -> None:
        if {images.layout for images in sources if images.split == "train"} == {JPEG}:
            raise UserError(
                "The resident loader cannot hold JPEGs. Pack with --encoding blocks or --encoding raw, "
                "or use the cpu loader."
            )

    def prepare(self, setting: Setting) -> None:
        super().prepare(setting)
        room = int(MEMORY_SHARE * self.transfer.free_bytes()) if setting.room is None else setting.room
        self._holder = holder = self._make_holder(setting, room)
        for number, stage in enumerate(setting.stages):
            for images in stage.sources:
                if images.layout != JPEG and not holder.will_hold(number, images):
                    log.warning(
                        "%s takes %s, and %s has room for %s in all, so each batch's crops are copied to it.",
                        *(images, decimal(images.column.nbytes), self.transfer.device, decimal(room)),
                    )
        holder.wait()

    def path_of(self, images: StoredImages, stage: int) -> RendererName:
        return "resident" if self._holder and self._holder.will_hold(stage, images) else "device"

    def holds(self, images: StoredImages) -> bool:
        return bool(self._holder and self._holder.get(images))

    def start(self, plan: Plan, normaliser: Normaliser | None = None) -> Finish:
        held = self._holder.get(plan.images) if self._holder else None
        render = self._start_held(plan, normaliser, held) if held else self._start_unheld(plan, normaliser)

        def finish() -> torch.Tensor:
            # A batch without a place is only a trial, such as the timing of a later phase.
            if self._holder and plan.place:
                self._holder.reach(plan.images)
            return render()

        return finish

    def close(self, wait: bool) -> None:
        super().close(wait)
        if self._holder:
            self._holder.close(wait)

    def _make_holder(self, setting: Setting, room: int) -> Holder:
        def approve(images: StoredImages, held: Held) -> bool:
            start = partial(self._start_held, held=held)
            if fault := pixel_fault(images, start, self.transfer, setting.normaliser):
                log.warning("Copying each batch's crops instead of holding the images, because %s.", fault)
            return not fault

        return Holder(self.transfer, setting.stages, room, approve)

    def _start_unheld(self, plan: Plan, normaliser: Normaliser | None) -> Finish:
        return super().start(plan, normaliser)

    def _start_held(self, plan: Plan, normaliser: Normaliser | None, held: Held) -> Finish:
        def finish() -> torch.Tensor:
            regions = plan.regions()
            strides = plan.row_bytes()
            (side, unit_bytes) = plan.images.layout
            within = regions[:, TOP] // side * strides + regions[:, LEFT] // side * unit_bytes
            table = window_table(plan, regions, held.offsets[plan.samples] + within, strides, side)
            return self._resize(held.stored, plan.images.layout, plan, table, normaliser)

        return finish


class AutoRenderer(ResidentRenderer, CpuRenderer):
    """JPEGs stay on the CPU path: decoding is most of their cost, and that path asks the least of the GPU.

    The choice does not go by the clock, and held and copied images give the same pixels, so free memory never changes
    a run's result.
    """

    @cached_property
    def _resize_windows(self) -> Callable[..., None]:
        """The torch twin is slower than the CPU path, so on a GPU it is Triton's kernel or a fault."""
        if self.transfer.device.type != "cuda":
            return resize_windows
        from fastimagenet.data.loader import resize_triton

        return resize_triton.resize_windows

    def check(self, sources: Sequence[StoredImages]) -> None:
        """It can read any store."""

    def prepare(self, setting: Setting) -> None:
        if fault := self._first_fault(setting, lambda images: images.layout != JPEG):
            return log.warning("The CPU makes all the pixels, because %s.", fault)
        log.info("The GPU's pixels agree with the CPU's to within rounding.")
        # Unless the network's memory is known, none is taken. Training begins on copies, and so waits for no upload.
        self._holder = self._make_holder(setting, setting.room or 0)

    def path_of(self, images: StoredImages, stage: int) -> RendererName:
        return super().path_of(images, stage) if self._holder and images.layout != JPEG else "cpu"

    def _start_unheld(self, plan: Plan, normaliser: Normaliser | None) -> Finish:
        on_device = self._holder and plan.images.layout != JPEG
        return (DeviceRenderer if on_device else CpuRenderer).start(self, plan, normaliser)
