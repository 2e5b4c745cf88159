"""Files and folders on this machine. Paths are strings: pathlib would cost a tenth of prep's time."""

import os
from typing import IO, NamedTuple

from fastimagenet.errors import UserError
from fastimagenet.sources.containers.base import File, Folder, Listing, UnreadableImageError
from fastimagenet.sources.names import is_litter


class LocalFile(NamedTuple):
    name: str
    location: str

    @property
    def remote(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        try:
            return os.stat(self.location).st_size
        except OSError:
            return 0  # reading it says why

    def open(self) -> IO[bytes]:
        return open(self.location, "rb")

    def read(self) -> bytes:
        try:
            with open(self.location, "rb", buffering=0) as file:
                return file.readall()
        except (FileNotFoundError, PermissionError) as error:
            raise UnreadableImageError(f"{error.strerror}: {os.path.realpath(self.location)}") from None

    def read_part(self, offset: int, length: int) -> bytes:
        with open(self.location, "rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)


class LocalFolder(NamedTuple):
    name: str
    location: str
    store: str | None = None  # the real path of a folder, at any depth, that is no part of the set

    def listing(self) -> Listing:
        folders: list[Folder] = []
        files: list[File] = []
        with os.scandir(self.location) as entries:
            for entry in entries:
                if entry.is_symlink() and not is_litter(entry.name):
                    self._check_link(entry)
                if entry.is_dir():
                    if not self._is_store(entry):
                        folders.append(LocalFolder(entry.name, entry.path, self.store))
                elif entry.is_file() or entry.is_symlink():
                    files.append(LocalFile(entry.name, entry.path))
        return Listing(self.name, self.location, folders, files)

    def _is_store(self, entry: os.DirEntry[str]) -> bool:
        if self.store is None or not (entry.is_symlink() or self.store.endswith(entry.name)):
            return False  # without resolving the path of every class
        return os.path.realpath(entry) == self.store

    def _check_link(self, link: os.DirEntry[str]) -> None:
        if link.is_dir():
            above = self.location
            while above != (parent := os.path.dirname(above)):
                if os.path.samefile(above, link):
                    raise UserError(f"The link {link.path} leads back to a folder that holds it. Remove the link.")
                above = parent
        elif "." not in link.name and not link.is_file():
            # A class or a split on a disk that is not mounted would otherwise vanish, and shift the labels.
            raise UserError(f"The link {link.path} leads to {os.readlink(link)}, which is gone. Mend or remove it.")
