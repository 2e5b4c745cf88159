"""Saving a run and restoring it. Checkpoints are safetensors files, so that loading one runs no code."""

import logging
import time
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch

from fastimagenet.distributed.ranks import local_rank
from fastimagenet.distributed.world import World
from fastimagenet.errors import DivergedError, StoppedError, UserError, raised_by_user
from fastimagenet.models.from_transformers import with_prefix
from fastimagenet.models.weight_files import (
    Checkpoint,
    DamagedCheckpointError,
    Description,
    Position,
    newest_checkpoint,
    read_checkpoint,
    read_final_weights,
    write_tensors,
)
from fastimagenet.recipe import Recipe
from fastimagenet.runs.inputs import RunInfo
from fastimagenet.runs.locate import local_copy, local_path_of, writing_run
from fastimagenet.runs.metrics import AnyRow, Record, first_wrong_row
from fastimagenet.runs.run_folder import CHECKPOINTS_NAME, RunFolder, record_divergence

NEWEST = 2  # so that a damaged newest one is not the end of the run

Tensors = dict[str, torch.Tensor]

log = logging.getLogger(__name__)


@dataclass
class SavedRun:
    """What a run folder holds."""

    name: str  # the folder's, for messages
    info: RunInfo
    metrics: list[Record]
    checkpoint: Checkpoint | None = None
    checkpoint_name: str | None = None
    final_table: list[AnyRow] | None = None  # if it has the final weights
    finished: bool = False  # on every machine

    @property
    def has_work(self) -> bool:
        """Whether it has a checkpoint of its own or a result, which only the same inputs may go on from."""
        return bool(self.checkpoint_name or self.final_table)

    @property
    def position(self) -> Position:
        return self.checkpoint.position if self.checkpoint else Position()


class Checkpointer:
    """While it is open, no other job can write the run folder. All ranks make each call together.

    Every machine keeps a `folder` unless it shares one with another, so losing a machine loses no checkpoint. A
    checkpoint is written while training goes on, and a failed write is raised by the next call.
    """

    def __init__(self, out: str | Path, world: World, minutes: float = 0) -> None:
        self.folder: RunFolder | None = None
        self.kept_epochs: Collection[int] = ()  # after which the checkpoint stays for good
        self._out = out
        self._world = world
        self._minutes = minutes
        self._last_saved = time.monotonic()
        self._publish: Callable[[], None] = lambda: None  # brings a remote folder up to date
        self._thread = ThreadPoolExecutor(1, "fastimagenet-checkpoint")
        self._writing: Future[None] | None = None
        self._buffers = SnapshotBuffers()

    def __enter__(self) -> Self:
        root = local_path_of(self._out)
        keeps = _is_first_to_see(root, self._world) if root else self._world.is_main

        def claim() -> None:
            if keeps:
                self.folder, self._publish = held.enter_context(writing_run(self._out))

        with ExitStack() as held:
            self._world.from_each(claim)
            self._held = held.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Publish what the trackers wrote as they closed. The other ranks wait, or torchrun would end this one."""
        self._thread.shutdown()
        on_all_ranks = error is None or (isinstance(error, StoppedError | DivergedError) and not raised_by_user(error))
        with self._held, suppress(Exception) if error else nullcontext():  # the first error is the one to show
            if on_all_ranks:
                self._world.from_each(self._publish)
            else:
                self._publish()

    def restore(self, info_for: Callable[[RunFolder], RunInfo]) -> SavedRun:
        """Return the copy of the run that has come furthest. `info_for` refuses a folder that holds another run."""
        own: SavedRun | None = None

        def look() -> tuple[int, ...]:
            nonlocal own
            if not self.folder:
                return ()
            own = _read_folder(self.folder, info_for(self.folder))
            return bool(own.final_table), own.position.epoch, own.position.step, len(own.info.starts)

        found = self._world.from_each(look)
        saved = self._world.from_rank(found.index(max(found)), own)
        assert saved
        # A machine that missed the end gets its copy by resuming from the last checkpoint.
        saved.finished = all(each[0] for each in found if each)
        return saved

    def save_info(self, info: RunInfo) -> None:
        """Record a start. This also takes an earlier start's divergence off a remote folder."""
        if self.folder:
            self.folder.write_info(info)
        self._world.from_each(self._publish)
        self._last_saved = time.monotonic()

    def reserve(self, live: Tensors) -> None:
        """Set aside the memory for snapshots of `live` now, so that the first `save` is as quick as the others."""
        if self.folder:
            self._buffers.begin(live)()

    def is_due(self) -> bool:
        return time.monotonic() - self._last_saved >= 60 * self._minutes

    def save(
        self,
        description: Description,
        position: Position,
        live: Tensors,
        on_host: Tensors | None = None,
        best: dict[str, str] | None = None,
    ) -> None:
        """Start saving the `live` tensors, which training goes on changing, and those `on_host`, which it does not.

        `best` maps a model's names to those in `live`, and also has those tensors saved as best.safetensors.
        """
        if folder := self.folder:
            self.wait()
            copies = self._buffers.begin(live)
            is_kept = not position.step and position.epoch in self.kept_epochs

            def write() -> None:
                _write(folder, Checkpoint(description, position, copies() | (on_host or {})), best, is_kept)
                self._publish()

            self._writing = self._thread.submit(write)
        self._last_saved = time.monotonic()

    def save_final(self, description: Description, weights: Tensors) -> None:
        """All ranks wait, so that any of them can read the weights as soon as `train` returns."""
        self._write_now(lambda folder: write_tensors(folder.weights_path, snapshot(weights), description))

    def record_divergence(self, epoch: int, sign: str) -> str | None:
        """Return where the user will find the last good checkpoint."""
        self._write_now(lambda folder: record_divergence(folder.root, epoch, sign))
        return self._world.from_rank(0, _newest_name(self.folder) if self.folder else None)

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def _write_now(self, write: Callable[[RunFolder], None]) -> None:
        def write_own() -> None:
            self.wait()
            if self.folder:
                write(self.folder)
            self._publish()

        self._world.from_each(write_own)


def _is_first_to_see(root: Path, world: World) -> bool:
    """Whether no lower rank has the same folder. Each machine leaves a mark in its own, and looks for the others'."""
    first_here = world.is_main or local_rank() == 0
    mark = root / f".mark-{uuid.uuid4().hex}"

    def leave_mark() -> str | None:
        if first_here:
            root.mkdir(parents=True, exist_ok=True)
            mark.touch()
        return mark.name if first_here else None

    try:
        marks = world.from_each(leave_mark)
        shared = any(name and (root / name).exists() for name in marks[: world.rank])
        world.from_each(lambda: None)  # all have looked
    finally:
        with suppress(OSError):
            mark.unlink()
    return first_here and not shared


def _write(folder: RunFolder, checkpoint: Checkpoint, best: dict[str, str] | None, is_kept: bool) -> None:
    if best:  # first, since a run that resumes from the checkpoint does not come back to this validation
        weights = {name: checkpoint.tensors[saved_as] for name, saved_as in best.items()}
        write_tensors(folder.best_path, weights, checkpoint.description)
    position = checkpoint.position
    path = folder.checkpoint_path(position.epoch, position.step)
    for each in [folder.kept_path(position.epoch)] * is_kept + [path]:  # the kept one first, for the same reason
        each.parent.mkdir(exist_ok=True)
        write_tensors(each, checkpoint.tensors, checkpoint.description, position=position.model_dump_json())
    # Any that sort after this one are damaged, or the run would have resumed from them.
    folder.keep_checkpoints([each for each in folder.checkpoints() if each.name <= path.name][-NEWEST:])


def _newest_name(folder: RunFolder) -> str | None:
    paths = folder.checkpoints()
    return f"{folder.name}/{CHECKPOINTS_NAME}/{paths[-1].name}" if paths else None


def _read_folder(folder: RunFolder, info: RunInfo) -> SavedRun:
    checkpoint = newest_checkpoint(folder)
    saved = SavedRun(folder.name, info, folder.read_metrics(), checkpoint, _newest_name(folder) if checkpoint else None)
    if not folder.weights_path.exists():
        return saved
    try:
        read_final_weights(folder)
    except DamagedCheckpointError as error:
        if not checkpoint:
            raise UserError(f"{error} The run has no checkpoint. Restore the file, or choose another --out.") from None
        log.warning("%s Making it again from the last checkpoint.", error)
        return saved
    # The checkpoint has the accuracies unrounded, but a finished run's checkpoints may have been deleted.
    tables = filter(None, (saved.position.rows, folder.read_table()))
    if not (sound := [rows for rows in tables if first_wrong_row(rows, saved.metrics) is None]):
        raise UserError(
            f"{folder.name} is finished, but its log.tsv is damaged or differs from its metrics.jsonl. Restore them, "
            "or score the weights with `fastimagenet evaluate`."
        )
    saved.final_table = max(sound, key=len)
    return saved


def checkpoint_to_continue(location: str, recipe: Recipe, classes: list[str]) -> Checkpoint:
    """Return another run's checkpoint, as the one that this run begins at."""
    with local_copy(location) as path:
        if not path.is_file():
            raise UserError(f"There is no checkpoint file {location}. Begin anew with another --out.")
        checkpoint = read_checkpoint(path)
    theirs = checkpoint.description
    if (theirs.arch, theirs.blurpool, theirs.classes) != (with_prefix(recipe.arch), recipe.blurpool, classes):
        raise UserError(
            f"{location} has another arch, blurpool or other classes than this run. Continue from one that matches, "
            "or fine-tune with --set pretrained=FILE."
        )
    if theirs.flip_average != recipe.flip_average:
        raise UserError(
            f"{location} brings its table, whose accuracies would be labelled wrongly under another flip_average. "
            f"Add --set flip_average={str(theirs.flip_average).lower()}; `evaluate` scores the result either way."
        )
    if theirs.holdout != recipe.holdout:
        raise UserError(
            f"{location} was trained and scored with holdout = {theirs.holdout:g}, and brings its table. "
            f"Add --set holdout={theirs.holdout:g}."
        )
    if checkpoint.position.epoch >= recipe.epochs:
        raise UserError(f"{location} has done {checkpoint.position.epoch} epochs. Continue it with a longer recipe.")
    afresh = {"step": 0, "stopping": False}  # a half-done epoch may have other steps now
    return Checkpoint(checkpoint.description, checkpoint.position.model_copy(update=afresh), checkpoint.tensors)


def snapshot(live: Tensors) -> Tensors:
    """Wait for the device, and return copies on the CPU that are the caller's to keep. Floats become fp32."""
    return {name: _as_saved(tensor.detach().to("cpu", copy=True)) for name, tensor in live.items()}


class _Slot(NamedTuple):
    """Where a tensor lies in a list of blocks of bytes."""

    block: int
    block_bytes: int
    dtype: torch.dtype
    offset: int | torch.SymInt
    shape: torch.Size
    strides: tuple[int, ...]

    def view(self, blocks: list[torch.Tensor]) -> torch.Tensor:
        whole = torch.empty(0, dtype=self.dtype).set_(blocks[self.block].untyped_storage())
        return whole.as_strided(self.shape, self.strides, self.offset)


class SnapshotBuffers:
    """Holds one snapshot at a time, in memory that is kept, since pinning or first touching it is the slow part.

    Most live tensors are views of a few flat blocks. The training thread only copies whole blocks, as bytes.
    """

    def __init__(self) -> None:
        self._allocate([], {}, pinned=False)

    def begin(self, live: Tensors) -> Callable[[], Tensors]:
        """Queue the copies behind the device's work, overwriting the last snapshot.

        The function returned waits for them, in any thread, and gives the tensors in the form that files hold.
        """
        blocks, slots = _blocks_of(live)
        gpu = next((block.device for block in blocks if block.is_cuda), None)
        if slots != self._slots:
            self._allocate(blocks, slots, pinned=gpu is not None)
        torch._foreach_copy_(self._blocks, blocks, non_blocking=True)
        # A blocking event lets its waiter sleep, where another would spin on a core.
        copied = torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(blocking=True)) if gpu else None

        def finish() -> Tensors:
            if copied:
                with torch.cuda.device(gpu):  # a new thread starts on GPU 0
                    copied.synchronize()
            if self._to_convert:  # in one call, since each takes the GIL from the training thread
                torch._foreach_copy_([self._saved[name] for name in self._to_convert], [*self._to_convert.values()])
            return self._saved

        return finish

    def _allocate(self, blocks: list[torch.Tensor], slots: dict[str, _Slot], pinned: bool) -> None:
        self._blocks = [torch.empty(block.shape, dtype=torch.uint8, pin_memory=pinned) for block in blocks]
        views = {name: slot.view(self._blocks) for name, slot in slots.items()}
        self._saved = {name: _as_saved(view) for name, view in views.items()}
        self._to_convert = {name: view for name, view in views.items() if view is not self._saved[name]}
        self._slots = slots


def _blocks_of(live: Tensors) -> tuple[list[torch.Tensor], dict[str, _Slot]]:
    numbers: dict[torch.UntypedStorage, int] = {}
    slots = {}
    for name, each in live.items():
        storage = each.untyped_storage()
        number = numbers.setdefault(storage, len(numbers))
        slots[name] = _Slot(number, storage.nbytes(), each.dtype, each.storage_offset(), each.shape, each.stride())
    return [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage in numbers], slots


def _as_saved(tensor: torch.Tensor) -> torch.Tensor:
    """Return the form that files hold: contiguous, and fp32 if it is a float. It may be `tensor` itself."""
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous()
