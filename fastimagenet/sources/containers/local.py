"""Files and folders on this machine. Paths are strings: pathlib would cost a tenth of prep's time."""

import errno
import logging
import os
import sys
from pathlib import Path
from typing import IO, NamedTuple

from fastimagenet.errors import UserError
from fastimagenet.sources.containers.base import File, Folder, Listing, UnreadableImageError
from fastimagenet.sources.names import is_litter

log = logging.getLogger(__name__)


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
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR):
                raise
            raise UnreadableImageError(f"{error.strerror}: {os.path.realpath(self.location)}") from None

    def read_part(self, offset: int, length: int) -> bytes:
        with open(self.location, "rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)


class LocalFolder(NamedTuple):
    name: str
    location: str
    store: str | None = None  # the real path of a folder, at any depth, that is no part of the set
    skips_bad_links: bool = False  # which is safe where folders are not classes

    def listing(self) -> Listing:
        folders: list[Folder] = []
        files: list[File] = []
        with os.scandir(self.location) as entries:
            for entry in entries:
                is_link, name = entry.is_symlink(), _as_text(entry.name)
                if is_link and not is_litter(name) and (fault := self._fault_of(entry)):
                    if not self.skips_bad_links:
                        raise UserError(f"{fault} Mend or remove the link.")
                    log.warning("%s Skipping it.", fault)
                elif os.path.isdir(entry) if is_link else entry.is_dir():  # the entry raises for a link in a loop
                    if not self._is_store(entry):
                        folders.append(self._replace(name=name, location=entry.path))
                elif is_link or entry.is_file():
                    files.append(LocalFile(name, entry.path))
        return Listing(self.name, self.location, folders, files)

    def _is_store(self, entry: os.DirEntry[str]) -> bool:
        if self.store is None or not (entry.is_symlink() or self.store.endswith(entry.name)):
            return False  # without resolving the path of every class
        return os.path.realpath(entry) == self.store

    def _fault_of(self, link: os.DirEntry[str]) -> str | None:
        if os.path.isdir(link):
            above = Path(self.location).absolute()
            if any(os.path.samefile(each, link) for each in (above, *above.parents)):
                return f"The link {link.path} leads back to a folder that holds it."
        elif "." not in link.name and not os.path.isfile(link):
            # A class or a split on a disk that is not mounted would otherwise vanish, and shift the labels.
            return f"The link {link.path} leads to {os.readlink(link)}, which is gone."
        return None


def _as_text(name: str) -> str:
    """An ASCII locale says nothing of accents, so such names are read as UTF-8, as on most machines."""
    if name.isascii() or sys.getfilesystemencoding() != "ascii":
        return name
    return os.fsencode(name).decode(errors="surrogateescape")
