"""A path on this machine, as a `Location`."""

from pathlib import Path
from typing import NamedTuple

from fastimagenet.utils.files import user_path


class LocalPath(NamedTuple):
    path: Path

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
