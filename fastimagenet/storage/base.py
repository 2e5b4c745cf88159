"""What a local path and an s3:// address have in common."""

from typing import Protocol


class Location(Protocol):
    @property
    def address(self) -> str:
        """The address as it was given, without doubled or trailing slashes."""

    @property
    def absolute(self) -> str:
        """An address that means the same from any working folder."""

    def exists(self, name: str = "") -> bool:
        """Return whether there is a file or folder `name` here, or without `name`, anything at this address."""

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""
