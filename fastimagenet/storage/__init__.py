"""Local and S3 files behind one interface: `location_of` an address."""

import hashlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from fastimagenet.storage.s3 import S3Prefix
from fastimagenet.utils.files import cache_folder, user_path


class LocalPath(NamedTuple):
    """A path on this machine. `S3Prefix` has the same members."""

    path: Path

    @property
    def remote(self) -> bool:
        """Whether reading is a download, and every machine sees the same files."""
        return False

    @property
    def address(self) -> str:
        """The path as it was given, without doubled or trailing slashes."""
        return str(self.path)

    @property
    def absolute(self) -> str:
        return str(user_path(self.path).resolve())

    def exists(self, name: str = "") -> bool:
        """Return whether the file or folder `name` is here, or without `name`, anything at this address."""
        return Path(self.absolute, name).exists()

    def read(self, name: str) -> bytes | None:
        return Path(self.absolute, name).read_bytes() if self.exists(name) else None

    def fetched(self, choose: Callable[[list[str]], list[str]]) -> AbstractContextManager[Path]:
        """Yield a local path to the file or folder. Of a remote folder, it has the files that `choose` names."""
        return nullcontext(user_path(self.path))


Location = LocalPath | S3Prefix


def location_of(address: str | Path) -> Location:
    return S3Prefix.at(str(address)) if str(address).startswith("s3://") else LocalPath(Path(address))


def scratch_folder(kind: str, location: Location) -> Path:
    """Return the folder in which this machine keeps its copy of `location`."""
    scratch = user_path(os.environ.get("FASTIMAGENET_SCRATCH") or cache_folder()).absolute()
    return scratch / kind / hashlib.sha256(os.fsencode(location.absolute)).hexdigest()[:16]
