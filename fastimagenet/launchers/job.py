"""What the launcher sends to every node, and what the nodes report."""

import hashlib
from typing import Literal, TypedDict

from pydantic import BaseModel

from fastimagenet.distributed.ranks import DEFAULT_TIMEOUT
from fastimagenet.errors import LostPeerError, StoppedError, UserError
from fastimagenet.launchers.workers import DEFAULT_RESTARTS
from fastimagenet.storage import is_s3

# A file in a RUN on S3 that says why a job failed, written by instances that are about to shut down.
LAST_FAILURE = "last-failure.txt"
WATCH_SPOT = "--watch-spot"


class Job(BaseModel):
    command: Literal["train", "doctor"] = "train"
    data: str
    run: str  # the doctor writes none, and this only names its job
    recipe: str  # TOML, since the user's file is not on the nodes
    user_files: dict[str, dict[str, str]] = {}  # likewise; see user_files.py
    options: list[str] = []  # further arguments of the command
    gpus: int | None = None
    procs: int | None = None
    port: int = 0
    timeout: int = DEFAULT_TIMEOUT
    max_restarts: int = DEFAULT_RESTARTS
    env: dict[str, str] = {}
    seconds_allowed: int | None = None  # after which it saves and stops
    mark_when_over: str | None = None  # a file to create
    mark_only_when_finished: bool = False
    first_address_file: str | None = None  # gets the first machine's address, and stays empty on that machine
    seconds_after_usr1: int | None = None  # for saving, where that signal announces a time limit

    @property
    def data_on_s3(self) -> bool:
        return is_s3(self.data)

    @property
    def run_on_s3(self) -> bool:
        return is_s3(self.run)


class NodePlace(BaseModel):
    """One machine's place in a job."""

    machines: int
    address: str  # of the first machine
    first: bool
    peer: str | None = None  # another machine, whose route tells the first one its own interface


class HostState(TypedDict):
    """A row of `launch status`."""

    host: str
    state: str
    detail: str


class Outcome(BaseModel):
    kind: Literal["finished", "error", "lost", "stopped"]
    message: str = ""
    time: float = 0.0
    has_spot_notice: bool = False  # the machine is about to be taken back

    def raise_unless_finished(self) -> None:
        if self.kind != "finished":
            raise {"error": UserError, "lost": LostPeerError, "stopped": StoppedError}[self.kind](self.message)


def job_name(run: str) -> str:
    """Return a name for a run folder that is safe in schedulers, tags and file names."""
    return "fastimagenet-" + hashlib.sha256(run.rstrip("/").encode(errors="surrogateescape")).hexdigest()[:12]
