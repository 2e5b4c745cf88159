"""Checkpoints: safetensors files, so that loading one runs no code, written atomically and behind the loop."""

import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self

import torch

from fastimagenet.distributed.ranks import local_rank
from fastimagenet.distributed.world import World
from fastimagenet.errors import DivergedError, StoppedError, raised_by_user
from fastimagenet.models.weight_files import Checkpoint, Description, Position, checkpoint_paths, write_tensors
from fastimagenet.runs.mirror import Mirror
from fastimagenet.runs.run_folder import RunFolder, is_run_file
from fastimagenet.storage.s3 import is_s3
from fastimagenet.utils.files import PARTIAL_SUFFIX, sole_writer, user_path


def as_saved(tensor: torch.Tensor) -> torch.Tensor:
    """Return the form that files hold: contiguous, and fp32 if it is a float. It may be `tensor` itself."""
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous()


class Layout(NamedTuple):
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

    def begin(self, live: dict[str, torch.Tensor]) -> Callable[[], dict[str, torch.Tensor]]:
        """Queue the copies behind the device's work, overwriting the last snapshot.

        The function returned waits for them, in any thread, and gives the tensors `as_saved`.
        """
        blocks, layouts = _blocks_of(live)
        gpu = next((block.device for block in blocks if block.is_cuda), None)
        if layouts != self._layouts:
            self._allocate(blocks, layouts, pinned=gpu is not None)
        torch._foreach_copy_(self._blocks, blocks, non_blocking=True)
        # A blocking event lets its waiter sleep, where another would spin on a core.
        copied = torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(blocking=True)) if gpu else None

        def finish() -> dict[str, torch.Tensor]:
            if copied:
                with torch.cuda.device(gpu):  # a new thread starts on GPU 0
                    copied.synchronize()
            if self._to_convert:  # in one call, since each takes the GIL from the training thread
                torch._foreach_copy_([self._saved[name] for name in self._to_convert], [*self._to_convert.values()])
            return self._saved

        return finish

    def _allocate(self, blocks: list[torch.Tensor], layouts: dict[str, Layout], pinned: bool) -> None:
        self._blocks = [torch.empty(block.shape, dtype=torch.uint8, pin_memory=pinned) for block in blocks]
        views = {name: layout.view(self._blocks) for name, layout in layouts.items()}
        self._saved = {name: as_saved(view) for name, view in views.items()}
        self._to_convert = {name: view for name, view in views.items() if view is not self._saved[name]}
        self._layouts = layouts


def _blocks_of(live: dict[str, torch.Tensor]) -> tuple[list[torch.Tensor], dict[str, Layout]]:
    numbers: dict[torch.UntypedStorage, int] = {}
    layouts = {}
    for name, each in live.items():
        storage = each.untyped_storage()
        number = numbers.setdefault(storage, len(numbers))
        layouts[name] = Layout(number, storage.nbytes(), each.dtype, each.storage_offset(), each.shape, each.stride())
    return [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage in numbers], layouts


class RunWriter:
    """A run folder that this process alone may write."""

    def __init__(self, out: str | Path, held: ExitStack) -> None:
        self._mirror = held.enter_context(Mirror(str(out))) if is_s3(out) else None
        if self._mirror:
            self.folder = self._mirror.folder
        else:
            root = user_path(out)
            self.folder = RunFolder(held.enter_context(sole_writer(root)), shown_as=str(root))

    def publish(self) -> None:
        """Bring a folder on S3 up to date."""
        if self._mirror:
            self._mirror.push()


def appoint_run_writer(out: str | Path, world: World, held: ExitStack) -> RunWriter | None:
    """Every machine keeps a copy unless it shares the folder with another, so losing one loses no checkpoint."""
    keeps = world.is_main if is_s3(out) else _first_to_see(user_path(out), world)
    run_writer = None

    def claim() -> None:
        nonlocal run_writer
        run_writer = RunWriter(out, held) if keeps else None

    def publish() -> None:
        if run_writer:
            run_writer.publish()

    def leave(_: object, error: BaseException | None, __: object) -> None:
        """Publish what the trackers wrote as they closed. The other ranks wait, or torchrun would end this one."""
        if error is None:
            world.from_each(publish)
            return
        with suppress(Exception):  # the first error is the one to show
            if isinstance(error, StoppedError | DivergedError) and not raised_by_user(error):  # on all ranks, then
                world.from_each(publish)
            else:
                publish()

    world.from_each(claim)
    held.push(leave)
    return run_writer


def _first_to_see(root: Path, world: World) -> bool:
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


KEPT = 2  # so that a damaged newest one is not the end of the run


def snapshot(live: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Wait for the device, and return copies on the CPU that are the caller's to keep. Floats become fp32."""
    return {name: as_saved(tensor.detach().to("cpu", copy=True)) for name, tensor in live.items()}


class CheckpointWriter:
    """Writes one checkpoint at a time while training goes on. A failed write is raised by the next call.

    On a rank that is no `run_writer` it does nothing.
    """

    def __init__(self, run_writer: RunWriter | None) -> None:
        self._run_writer = run_writer
        self._thread = ThreadPoolExecutor(1, "fastimagenet-checkpoint")
        self._writing: Future[None] | None = None
        self._buffers = SnapshotBuffers()

    def reserve(self, live: dict[str, torch.Tensor]) -> None:
        """Set aside the memory for snapshots of `live` now, so that the first `save` is as quick as the others."""
        if self._run_writer:
            self.wait()
            self._buffers.begin(live)()

    def save(
        self,
        description: Description,
        position: Position,
        live: dict[str, torch.Tensor],
        on_host: dict[str, torch.Tensor] | None = None,
        best: dict[str, str] | None = None,
    ) -> None:
        """Start saving the `live` tensors, which training goes on changing, and those `on_host`, which it does not.

        `best` maps a model's names to those in `live`, and also has those tensors saved as best.safetensors.
        """
        if run_writer := self._run_writer:
            self.wait()
            copies = self._buffers.begin(live)
            self._writing = self._thread.submit(
                lambda: _write(run_writer, Checkpoint(description, position, copies() | (on_host or {})), best)
            )

    def save_final(self, description: Description, weights: dict[str, torch.Tensor]) -> None:
        self.wait()
        if self._run_writer:
            write_tensors(self._run_writer.folder.weights_path, snapshot(weights), description)
        self.publish()

    def publish(self) -> None:
        """Bring a folder on S3 up to date now."""
        self.wait()
        if self._run_writer:
            self._run_writer.publish()

    def newest(self) -> str | None:
        """Where the user will find the last checkpoint."""
        self.wait()
        paths = checkpoint_paths(self._run_writer.folder.checkpoints_path) if self._run_writer else []
        return f"{self._run_writer.folder.name}/checkpoints/{paths[-1].name}" if self._run_writer and paths else None

    def check(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()


def _write(run_writer: RunWriter, checkpoint: Checkpoint, best: dict[str, str] | None) -> None:
    if best:  # first, since a run that resumes from the checkpoint does not come back to this validation
        weights = {name: checkpoint.tensors[saved_as] for name, saved_as in best.items()}
        write_tensors(run_writer.folder.best_path, weights, checkpoint.description)
    position = checkpoint.position
    run_writer.folder.checkpoints_path.mkdir(exist_ok=True)
    name = f"epoch-{position.epoch:05}-step-{position.step:07}.safetensors"
    path = run_writer.folder.checkpoints_path / name
    write_tensors(path, checkpoint.tensors, checkpoint.description, position=position.model_dump_json())
    _prune(run_writer.folder.checkpoints_path, name)
    run_writer.publish()


def _prune(folder: Path, newest: str) -> None:
    """Delete older checkpoints and half-written ones. A file under any other name is the user's."""
    # Any that sort after the newest are damaged, or the run would have resumed from them.
    kept = [path for path in checkpoint_paths(folder) if path.name <= newest][-KEPT:]
    for path in list(folder.iterdir()):
        if path not in kept and is_run_file(f"checkpoints/{path.name.removesuffix(PARTIAL_SUFFIX)}"):
            path.unlink()
