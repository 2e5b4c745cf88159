"""Which ranks write the run folder: one for every file system that the ranks have."""

import os
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from fastimagenet.files import sole_writer
from fastimagenet.remote.mirror import Mirror
from fastimagenet.remote.s3 import is_s3
from fastimagenet.results.run_folder import RunFolder
from fastimagenet.training.world import World


class Keeper:
    """A run folder that this process alone may write."""

    def __init__(self, out: str | Path, held: ExitStack) -> None:
        self._mirror = held.enter_context(Mirror(str(out))) if is_s3(out) else None
        self.folder = self._mirror.folder if self._mirror else RunFolder(Path(out).expanduser())
        if not self._mirror:
            held.enter_context(sole_writer(self.folder.root))

    def publish(self) -> None:
        """Bring a folder on S3 up to date."""
        if self._mirror:
            self._mirror.push()


def appoint_keeper(out: str | Path, world: World, held: ExitStack) -> Keeper | None:
    """Every machine keeps a copy unless it shares the folder with another, so losing one loses no checkpoint."""
    keeps = world.leads if is_s3(out) else _first_to_see(Path(out).expanduser(), world)
    keeper = None

    def claim() -> None:
        nonlocal keeper
        keeper = Keeper(out, held) if keeps else None

    world.from_each(claim)
    return keeper


def _first_to_see(root: Path, world: World) -> bool:
    """Whether no lower rank has the same folder. Each machine leaves a mark in its own, and looks for the others'."""
    first_here = world.leads or os.environ.get("LOCAL_RANK", "0") == "0"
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
