"""A folder on S3. Credentials, region and endpoint are boto3's usual ones."""

import hashlib
import os
import re
from pathlib import Path

from fastimagenet.errors import UserError
from fastimagenet.files import cache_folder
from fastimagenet.sources.containers.s3 import S3File, asking_s3


def is_s3(location: str | Path) -> bool:
    return str(location).startswith("s3://")


class ConflictError(Exception):
    """A conditional write lost to someone else's."""


class S3Prefix:
    def __init__(self, url: str) -> None:
        self.bucket, _, key = url.removeprefix("s3://").rstrip("/").partition("/")
        if not re.fullmatch(r"[\w.-]+", self.bucket):
            # Not echoed: it may be s3://key:secret@bucket.
            raise UserError("An s3:// address has a bad bucket name. Write s3://BUCKET/PATH, with no credentials.")
        self._prefix = f"{key}/" if key else ""
        self.url = f"s3://{self.bucket}/{key}".rstrip("/")

    def local_folder(self, kind: str) -> Path:
        """Where this machine keeps its copy."""
        scratch = Path(os.environ.get("FASTIMAGENET_SCRATCH") or cache_folder())
        return scratch / kind / hashlib.sha256(self.url.encode()).hexdigest()[:16]

    def names(self) -> list[str]:
        with asking_s3(self.url) as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self._prefix)
            return [each["Key"].removeprefix(self._prefix) for page in pages for each in page.get("Contents", ())]

    def read(self, name: str) -> bytes | None:
        with asking_s3(self.url) as client:
            try:
                return client.get_object(Bucket=self.bucket, Key=self._prefix + name)["Body"].read()
            except client.exceptions.NoSuchKey:
                return None

    def read_part(self, name: str, start: int, stop: int) -> bytes:
        return S3File(self.bucket, self._prefix + name, stop).read_part(start, stop - start)

    def tag_of(self, name: str) -> str | None:
        """What identifies an object's present content, or None if there is no such object."""
        with asking_s3(self.url) as client:
            listed = client.list_objects_v2(Bucket=self.bucket, Prefix=self._prefix + name, MaxKeys=1)
        return next((each["ETag"] for each in listed.get("Contents", ()) if each["Key"] == self._prefix + name), None)

    def write(self, name: str, content: bytes, **condition: str) -> str:
        """Returns the new tag. `condition` is IfMatch or IfNoneMatch."""
        with asking_s3(self.url) as client:
            try:
                return client.put_object(Bucket=self.bucket, Key=self._prefix + name, Body=content, **condition)["ETag"]
            except client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                    raise ConflictError from None
                raise

    def delete(self, name: str) -> None:
        with asking_s3(self.url) as client:
            client.delete_object(Bucket=self.bucket, Key=self._prefix + name)
