"""A run folder on S3: worked on in a local copy, and uploaded after every checkpoint."""

import contextlib
import logging
import shutil
import threading
import time
import uuid
from pathlib import Path
from typing import Self

from fastimagenet.errors import LostPeerError, TransientError, UserError
from fastimagenet.runs.run_folder import RunFolder, is_needed_to_resume, is_run_file
from fastimagenet.storage import scratch_folder
from fastimagenet.storage.s3 import ConflictError, S3Prefix
from fastimagenet.utils.files import sole_writer

LEASE_NAME = "lease"
RENEW_SECONDS = 10.0
# A lease that is seen unchanged for this long is a dead job's. No two machines' clocks are compared.
EXPIRY_SECONDS = 35.0

log = logging.getLogger(__name__)


class TakenError(UserError):
    pass


class Mirror:
    """While it is open, this process is the only writer of the folder on S3, and `folder` is a copy of it."""

    def __init__(self, url: str) -> None:
        self._remote = S3Prefix.at(url)
        self._home = scratch_folder("runs", self._remote)
        # A new path each time, since MLflow keeps a database open for as long as the process lives.
        self.folder = RunFolder(self._home / "run" / uuid.uuid4().hex, shown_as=self._remote.address)
        self._uploaded: dict[str, tuple[int, int]] = {}
        self._tag: str | None = None
        self._owner = uuid.uuid4().hex.encode()
        self._renewing = threading.Lock()
        self._closing = threading.Event()
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as held:
            self._take_lease()
            held.callback(self._release_lease)
            threading.Thread(target=self._keep_lease, name="lease", daemon=True).start()
            held.enter_context(sole_writer(self._home))
            # S3 is the truth: a copy left here must not revive a run that the user has deleted there.
            shutil.rmtree(self.folder.root.parent, ignore_errors=True)
            self.folder.root.mkdir(parents=True)
            held.callback(shutil.rmtree, self.folder.root.parent)
            with contextlib.suppress(UserError):  # it takes permissions that a run can do without
                self._remote.abort_uploads(is_run_file)
            for name in filter(is_needed_to_resume, self._remote.names()):
                self._remote.download(name, self.folder.root / name)
                self._uploaded[name] = _stamp(self.folder.root / name)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def push(self) -> None:
        try:
            self._push()
        except TransientError as error:
            raise LostPeerError(str(error)) from None  # so that a passing failure costs a restart, and not the run

    def _push(self) -> None:
        self._renew()
        names = self.folder.file_names()
        for name in names:
            if self._uploaded.get(name) != (stamp := _stamp(self.folder.root / name)):
                with self.folder.open_for_copying(name) as file:
                    self._remote.upload(name, file)
                self._uploaded[name] = stamp
        for name in self._uploaded.keys() - set(names):
            self._remote.delete(name)
            del self._uploaded[name]

    def _take_lease(self) -> None:
        tag = self._remote.etag(LEASE_NAME)
        if tag:
            log.info(
                "%s has a writer's lease. Waiting up to %.0f s to see if it is alive.",
                self._remote.address,
                EXPIRY_SECONDS,
            )
            deadline = time.monotonic() + EXPIRY_SECONDS
            while (now := self._remote.etag(LEASE_NAME)) == tag and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 10)
            tag = now and tag
        self._tag = tag
        self._renew()

    def _renew(self) -> None:
        with self._renewing:
            condition = {"IfMatch": self._tag} if self._tag else {"IfNoneMatch": "*"}
            try:
                self._tag = self._remote.write(LEASE_NAME, self._owner + b" " + uuid.uuid4().hex.encode(), **condition)
            except ConflictError:
                if (self._remote.read(LEASE_NAME) or b"").startswith(self._owner):  # only a reply was lost
                    self._tag = self._remote.etag(LEASE_NAME)
                    return
                raise TakenError(
                    f"Another job is writing {self._remote.address}. Wait for it, stop it, or choose another --out."
                ) from None

    def _keep_lease(self) -> None:
        while not self._closing.wait(RENEW_SECONDS):
            with contextlib.suppress(UserError):  # the next push meets the same failure, where it can be reported
                self._renew()

    def _release_lease(self) -> None:
        self._closing.set()
        with self._renewing, contextlib.suppress(UserError):  # left behind, it expires
            if self._remote.etag(LEASE_NAME) == self._tag:
                self._remote.delete(LEASE_NAME)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
