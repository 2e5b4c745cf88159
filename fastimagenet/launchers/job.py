"""A run as every node is told of it, and how it ended there."""

import hashlib
from typing import Literal

from pydantic import BaseModel

from fastimagenet.distributed.ranks import DEFAULT_TIMEOUT
from fastimagenet.errors import LostPeerError, StoppedError, UserError
from fastimagenet.launchers.workers import DEFAULT_RESTARTS

# In a RUN on S3: why a job ended, left there by machines that are about to end themselves.
LAST_WORDS = "last-failure.txt"


class Job(BaseModel):
    command: Literal["train", "doctor"] = "train"
    data: str
    run: str  # the doctor writes none, and this only names its job
    recipe: str  # TOML, since the user's file is not on the nodes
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


class Seat(BaseModel):
    """One machine's place in a job."""

    machines: int
    address: str  # of the first machine
    first: bool
    peer: str | None = None  # another machine, whose route tells the first one its own interface


class Outcome(BaseModel):
    kind: Literal["finished", "error", "lost", "stopped"]
    message: str = ""
    time: float = 0.0

    def raise_unless_finished(self) -> None:
        if self.kind != "finished":
            raise {"error": UserError, "lost": LostPeerError, "stopped": StoppedError}[self.kind](self.message)


def job_name(run: str) -> str:
    """A plain word for a run folder, for schedulers, tags and file names."""
    return "fastimagenet-" + hashlib.sha256(run.rstrip("/").encode(errors="surrogateescape")).hexdigest()[:12]
