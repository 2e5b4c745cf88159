"""Objects and prefixes on S3. Credentials, region and endpoint are boto3's usual ones."""

import functools
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from fastimagenet.errors import UserError
from fastimagenet.extras import require

CONNECTIONS = 16
BLOCK_BYTES = 16 << 20  # of one request, when a file is read in order
ATTEMPTS = 3


def is_s3(address: str | Path) -> bool:
    return str(address).startswith("s3://")


class ConflictError(Exception):
    """A conditional write lost to someone else's."""


@functools.cache
def _client(process: int) -> Any:
    """Return this process's own client, since connections do not survive a fork."""
    boto3, config = (require(module, "aws", "s3://") for module in ("boto3", "botocore.config"))
    settings = config.Config(max_pool_connections=CONNECTIONS, retries={"mode": "standard"})
    return boto3.Session().client("s3", config=settings)


@contextmanager
def _requests(location: str) -> Iterator[Any]:
    errors = require("botocore.exceptions", "aws", "s3://")
    try:
        yield _client(os.getpid())
    except (errors.BotoCoreError, errors.ClientError) as error:
        raise UserError(
            f"Cannot use {location}: {str(error).rstrip('.')}. Check the address, your AWS credentials and the "
            "network, and run the same command again; finished work is kept."
        ) from None


class S3File(NamedTuple):
    bucket: str
    key: str
    nbytes: int
    remote: bool = True

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def location(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Ranges(self), BLOCK_BYTES)

    def read(self) -> bytes:
        return self.read_part(0, self.nbytes)

    def read_part(self, offset: int, length: int) -> bytes:
        last = min(offset + length, self.nbytes) - 1
        if last < offset:
            return b""
        with _requests(self.location) as client:
            errors = require("botocore.exceptions", "aws", "s3://")
            attempts_left = ATTEMPTS
            while True:
                body = client.get_object(Bucket=self.bucket, Key=self.key, Range=f"bytes={offset}-{last}")["Body"]
                try:
                    return body.read()
                except errors.BotoCoreError:  # boto3 repeats a failed request, but not a body that breaks off
                    if not (attempts_left := attempts_left - 1):
                        raise


class S3Prefix(NamedTuple):
    """A folder on S3, as a `Location`."""

    bucket: str
    prefix: str  # empty, or ending in a slash

    @classmethod
    def at(cls, address: str) -> "S3Prefix":
        bucket, _, key = address.removeprefix("s3://").rstrip("/").partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket):
            # Not echoed: it may be s3://key:secret@bucket.
            raise UserError("An s3:// address has a bad bucket name. Write s3://BUCKET/PATH, with no credentials.")
        return cls(bucket, key and f"{key}/")

    @property
    def address(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    @property
    def absolute(self) -> str:
        return self.address

    @property
    def parent(self) -> "S3Prefix":
        return S3Prefix(self.bucket, self.prefix[: self.prefix.rfind("/", 0, -1) + 1])

    def children(self) -> tuple[list["S3Prefix"], list[S3File]]:
        pages = self._list(Delimiter="/")
        folders = [S3Prefix(self.bucket, each["Prefix"]) for page in pages for each in page.get("CommonPrefixes", ())]
        files = [S3File(self.bucket, each["Key"], each["Size"]) for page in pages for each in page.get("Contents", ())]
        return folders, [file for file in files if file.name]

    def names(self) -> list[str]:
        """Return the names of the files at any depth."""
        return [each["Key"].removeprefix(self.prefix) for page in self._list() for each in page.get("Contents", ())]

    def is_folder(self) -> bool:
        return not self.prefix or bool(self._first(self.prefix))

    def as_file(self) -> S3File | None:
        """Return the object that has this very address, if there is one."""
        found = self._first(key := self.prefix[:-1])
        return S3File(self.bucket, key, found["Size"]) if found.get("Key") == key else None

    def exists(self, name: str = "") -> bool:
        target = S3Prefix.at(f"{self.address}/{name}")
        return bool(target.as_file()) or target.is_folder()

    def read(self, name: str) -> bytes | None:
        with _requests(self.address) as client:
            try:
                return client.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].read()
            except client.exceptions.NoSuchKey:
                return None

    def read_part(self, name: str, start: int, stop: int) -> bytes:
        return S3File(self.bucket, self.prefix + name, stop).read_part(start, stop - start)

    def etag(self, name: str) -> str | None:
        found = self._first(self.prefix + name)
        return found["ETag"] if found.get("Key") == self.prefix + name else None

    def write(self, name: str, content: bytes, **condition: str) -> str:
        """Return the new ETag. `condition` is IfMatch or IfNoneMatch."""
        with _requests(self.address) as client:
            try:
                return client.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=content, **condition)["ETag"]
            except client.exceptions.ClientError as error:
                if error.response["Error"]["Code"] in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                    raise ConflictError from None
                raise

    def delete(self, name: str) -> None:
        with _requests(self.address) as client:
            client.delete_object(Bucket=self.bucket, Key=self.prefix + name)

    def _list(self, **options: str) -> list[dict[str, Any]]:
        with _requests(self.address) as client:
            paginator = client.get_paginator("list_objects_v2")
            return list(paginator.paginate(Bucket=self.bucket, Prefix=self.prefix, **options))

    def _first(self, prefix: str) -> dict[str, Any]:
        """Return the listing's entry for the first key that begins with `prefix`, or an empty one."""
        with _requests(self.address) as client:
            return (client.list_objects_v2(Bucket=self.bucket, Prefix=prefix, MaxKeys=1).get("Contents") or [{}])[0]


class _Ranges(io.RawIOBase):
    def __init__(self, file: S3File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.nbytes)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._file.read_part(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
