"""Sending and receiving a run folder as a tar stream."""

import shutil
import tarfile
from pathlib import Path
from typing import IO

from fastimagenet.files import PARTIAL_SUFFIX, sole_writer
from fastimagenet.runs.run_folder import RunFolder, is_run_file


def send_run(root: Path, stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w|") as archive:
        for name in RunFolder(root).file_names():
            archive.add(root / name, name)


def receive_run(root: Path, stream: IO[bytes]) -> None:
    """Replace the run in `root` with the one that arrives. A broken transfer changes nothing, and other files stay."""
    with sole_writer(root):
        arrived: dict[str, Path] = {}
        try:
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    if is_run_file(member.name) and (content := archive.extractfile(member)):
                        partial = arrived[member.name] = root / (member.name + PARTIAL_SUFFIX)
                        partial.parent.mkdir(exist_ok=True)
                        with partial.open("wb") as file:
                            shutil.copyfileobj(content, file)
            for name, partial in arrived.items():
                partial.replace(root / name)
        finally:
            for partial in arrived.values():
                partial.unlink(missing_ok=True)
        if any(name.startswith("checkpoints/") for name in arrived):
            for name in set(RunFolder(root).file_names()) - arrived.keys():
                if name.startswith("checkpoints/"):
                    (root / name).unlink()
