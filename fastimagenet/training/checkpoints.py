"""Checkpoints: safetensors files, so that loading one runs no code, written atomically and behind the loop."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import torch

from fastimagenet.files import PARTIAL_SUFFIX
from fastimagenet.models.weight_files import Checkpoint, Description, Position, checkpoint_paths, write_tensors
from fastimagenet.runs.run_folder import is_run_file
from fastimagenet.training.run_writer import RunWriter
from fastimagenet.training.snapshots import SnapshotBuffers, as_saved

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
        writing, self._writing = self._writing, None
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
