"""Sending and receiving a run folder as a tar stream."""

import shutil
import tarfile
from pathlib import Path
from typing import IO

from fastimagenet.errors import TransientError
from fastimagenet.files import PARTIAL_SUFFIX, sole_writer
from fastimagenet.runs.diverged import DIVERGED_NAME
from fastimagenet.runs.run_folder import RunFolder, is_run_file


def send_run(root: Path, stream: IO[bytes]) -> None:
    folder = RunFolder(root)
    names = folder.file_names()
    # With a count, since tarfile takes a stream that breaks between two files for a whole one.
    with tarfile.open(fileobj=stream, mode="w|", pax_headers={"files": str(len(names))}) as archive:
        for name in names:
            with folder.open_for_copying(name) as file:
                archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)


def receive_run(root: Path, stream: IO[bytes]) -> None:
    """Replace the run in `root` with the one that arrives. A broken transfer changes nothing, and other files stay."""
    with sole_writer(root) as held:
        arrived: list[str] = []
        try:
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    if is_run_file(member.name) and (content := archive.extractfile(member)):
                        arrived.append(member.name)
                        (held.path / member.name).parent.mkdir(parents=True, exist_ok=True)
                        with (held.path / (member.name + PARTIAL_SUFFIX)).open("wb") as file:
                            shutil.copyfileobj(content, file)
                if len(arrived) < int(archive.pax_headers.get("files", 0)):
                    raise tarfile.ReadError("files are missing")
            for name in dict.fromkeys(arrived):
                (held.path / (name + PARTIAL_SUFFIX)).replace(held.path / name)
        except tarfile.TarError as error:
            raise TransientError(f"The copy of the run to {root} broke off: {error}.") from None
        finally:
            for name in arrived:
                (held.path / (name + PARTIAL_SUFFIX)).unlink(missing_ok=True)
        has_checkpoint = any(name.startswith("checkpoints/") for name in arrived)
        # The rest is still true of the run, and a machine that joined it late may never have had it.
        for name in set(RunFolder(held).file_names()) - set(arrived):
            if name == DIVERGED_NAME or (has_checkpoint and name.startswith("checkpoints/")):
                (held.path / name).unlink()
