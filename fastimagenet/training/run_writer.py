"""Which ranks write the run folder: one for every file system that the ranks have."""

import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from fastimagenet.distributed.ranks import local_rank
from fastimagenet.distributed.world import World
from fastimagenet.errors import DivergedError, StoppedError
from fastimagenet.files import sole_writer, user_path
from fastimagenet.runs.mirror import Mirror
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.storage.s3 import is_s3
from fastimagenet.user_code import raised_by_user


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
    keeps = world.leads if is_s3(out) else _first_to_see(user_path(out), world)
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
    first_here = world.leads or local_rank() == 0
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
