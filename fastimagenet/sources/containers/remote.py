"""A folder on S3 as a source of images, read in place."""

from typing import NamedTuple

from fastimagenet.sources.containers.base import Listing
from fastimagenet.storage.s3 import S3Prefix


class RemoteFolder(NamedTuple):
    location: S3Prefix

    @property
    def name(self) -> str:
        return self.location.prefix[:-1].rpartition("/")[2]

    def listing(self) -> Listing:
        folders, files = self.location.children()
        return Listing(self.name, self.location.address, [*map(RemoteFolder, folders)], [*files])
