"""Local and S3 files behind one interface. No other package tests for s3:// or talks to S3."""

import hashlib
import os
from pathlib import Path

from fastimagenet.storage.local import LocalPath
from fastimagenet.storage.s3 import S3Prefix, is_s3
from fastimagenet.utils.files import cache_folder, user_path

__all__ = ["is_s3", "location_of", "scratch_folder"]

# Both have `address`, `absolute`, `exists` and `read`.
Location = LocalPath | S3Prefix


def location_of(address: str | Path) -> Location:
    return S3Prefix.at(str(address)) if is_s3(address) else LocalPath(Path(address))


def scratch_folder(kind: str, location: Location) -> Path:
    """Return the folder in which this machine keeps its copy of `location`."""
    scratch = user_path(os.environ.get("FASTIMAGENET_SCRATCH") or cache_folder()).absolute()
    return scratch / kind / hashlib.sha256(os.fsencode(location.absolute)).hexdigest()[:16]
