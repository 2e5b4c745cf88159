"""Objects and prefixes on S3. Credentials, region and endpoint are boto3's usual ones."""

import functools
import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from fastimagenet.errors import TransientError, UserError, require

CONNECTIONS = 16
BLOCK_BYTES = 16 << 20  # of one request, when a file is read in order
RETRY_SECONDS = (0.2, 1, 2, 4)  # the pauses between attempts at a download that breaks off
# Replies that say "not now". Any other refusal would be repeated.
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest")

Value = TypeVar("Value")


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
        may_pass = (
            isinstance(error, errors.ConnectionError | errors.HTTPClientError)
            or _status(error) in _PASSING_STATUSES
            or (isinstance(error, errors.ClientError) and error.response["Error"].get("Code") in _PASSING_CODES)
        )
        raise (TransientError if may_pass else UserError)(
            f"Cannot use {location}: {str(error).rstrip('.')}. Check the address, your AWS credentials and the "
            "network, and run the same command again; finished work is kept."
        ) from None


def _status(error: Exception) -> int:
    return (getattr(error, "response", None) or {}).get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _transfer_settings() -> Any:
    # On some GPU instances boto3 would choose its C client, which has errors of its own and ignores the endpoint.
    return require("boto3.s3.transfer", "aws", "s3://").TransferConfig(preferred_transfer_client="classic")


def _persevering(location: str, download: Callable[[], Value]) -> Value:
    """boto3 repeats a request that fails, but not every body that breaks off."""
    from boto3.exceptions import RetriesExceededError
    from botocore.exceptions import FlexibleChecksumError, IncompleteReadError, ReadTimeoutError, ResponseStreamingError
    from s3transfer.exceptions import S3DownloadFailedError  # the object was replaced between two of its parts
    from urllib3.exceptions import HTTPError  # botocore passes a TLS error on as urllib3 raises it

    in_a_body = (FlexibleChecksumError, IncompleteReadError, ReadTimeoutError, ResponseStreamingError, HTTPError)
    pauses = list(RETRY_SECONDS)
    while True:
        try:
            return download()
        except (*in_a_body, RetriesExceededError, S3DownloadFailedError) as error:
            if not pauses:
                raise TransientError(
                    f"The download of {location} broke off {len(RETRY_SECONDS) + 1} times, last with: "
                    f"{error}. Check the network and any proxy, and run the same command again; finished work is kept."
                ) from None
        time.sleep(pauses.pop(0))


def _read(client: Any, bucket: str, key: str, **options: str) -> bytes:
    def attempt() -> bytes:
        with closing(client.get_object(Bucket=bucket, Key=key, **options)["Body"]) as body:
            return body.read()

    return _persevering(f"s3://{bucket}/{key}", attempt)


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
            return _read(client, self.bucket, self.key, Range=f"bytes={offset}-{last}")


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
    def remote(self) -> bool:
        return True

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
        pages = list(self._pages(Delimiter="/"))
        folders = [S3Prefix(self.bucket, each["Prefix"]) for page in pages for each in page.get("CommonPrefixes", ())]
        files = [S3File(self.bucket, each["Key"], each["Size"]) for page in pages for each in page.get("Contents", ())]
        # A directory bucket lists in no particular order.
        return sorted(folders), sorted(file for file in files if file.name)

    def names(self) -> list[str]:
        """Return the names of the files at any depth."""
        keys = (each["Key"] for page in self._pages() for each in page.get("Contents", ()))
        return sorted(key.removeprefix(self.prefix) for key in keys)

    def is_folder(self) -> bool:
        return not self.prefix or any(page.get("Contents") for page in self._pages(MaxKeys=1))

    def as_file(self) -> S3File | None:
        """Return the object that has this very address, if there is one."""
        found = self._head(key := self.prefix[:-1]) if self.prefix else None
        return S3File(self.bucket, key, found["ContentLength"]) if found else None

    def exists(self, name: str = "") -> bool:
        target = S3Prefix.at(f"{self.address}/{name}")
        # The folder first: a policy for PATH/* does not allow asking for the object PATH.
        return target.is_folder() or bool(target.as_file())

    def read(self, name: str) -> bytes | None:
        with _requests(self.address) as client:
            try:
                return _read(client, self.bucket, self.prefix + name)
            except client.exceptions.NoSuchKey:
                return None

    def read_part(self, name: str, start: int, stop: int) -> bytes:
        return S3File(self.bucket, self.prefix + name, stop).read_part(start, stop - start)

    @contextmanager
    def fetched(self, choose: Callable[[list[str]], list[str]]) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="fastimagenet-") as scratch:
            copy = Path(scratch, Path(self.address).name)
            names = choose(self.names())
            for name in names:
                self.download(name, copy / name)
            if not names and (file := self.as_file()):
                self.parent.download(file.name, copy)
            if not copy.exists():
                raise UserError(f"There is no run or file at {self.address} yet. Check the address.")
            yield copy

    def download(self, name: str, path: Path) -> None:
        """Fetch a file of any size to `path`, whole or not at all. One that is not there is passed over."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with _requests(self.address) as client:
            fetch = functools.partial(client.download_file, self.bucket, self.prefix + name, str(path))
            try:
                _persevering(f"{self.address}/{name}", lambda: fetch(Config=_transfer_settings()))
            except client.exceptions.ClientError as error:
                if _status(error) != 404:
                    raise

    def upload(self, name: str, file: IO[bytes]) -> None:
        """Store a file of any size. A large one goes in parts, and appears when all have arrived."""
        with _requests(f"{self.address}/{name}") as client:
            client.upload_fileobj(file, self.bucket, self.prefix + name, Config=_transfer_settings())

    def abort_uploads(self, of: Callable[[str], bool]) -> None:
        """Delete the parts of unfinished uploads with such names. S3 bills them, but lists them as no file."""
        with _requests(self.address) as client:
            for each in client.list_multipart_uploads(Bucket=self.bucket, Prefix=self.prefix).get("Uploads", ()):
                if of(each["Key"].removeprefix(self.prefix)):
                    client.abort_multipart_upload(Bucket=self.bucket, Key=each["Key"], UploadId=each["UploadId"])

    def etag(self, name: str) -> str | None:
        found = self._head(self.prefix + name)
        return found["ETag"] if found else None

    def write(self, name: str, content: bytes, **condition: str) -> str:
        """Store a small file, and return its ETag. `condition` is IfMatch or IfNoneMatch."""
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

    def _pages(self, **options: Any) -> Iterator[dict[str, Any]]:
        """List this folder. A directory bucket lists nothing else, since its prefixes must end in a slash."""
        with _requests(self.address) as client:
            yield from client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket, Prefix=self.prefix, **options
            )

    def _head(self, key: str) -> dict[str, Any] | None:
        with _requests(f"s3://{self.bucket}/{key}") as client:
            try:
                return client.head_object(Bucket=self.bucket, Key=key)
            except client.exceptions.ClientError as error:
                if _status(error) == 404:
                    return None
                raise


class _Ranges(io.RawIOBase):
    def __init__(self, file: S3File) -> None:
        self._file = file
        self._position = 0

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
