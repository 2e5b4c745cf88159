"""What passes between a launcher, its nodes and their ranks: the job, and how it ended."""

import hashlib
import json
import os
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from fastimagenet.distributed.ranks import rank_and_host, under_torchrun
from fastimagenet.errors import LostPeerError, RestartError, StoppedError, TransientError, UserError, explain
from fastimagenet.options import Options, flag_of

DEFAULT_RESTARTS = 3
AGENT_VARIABLE = "FASTIMAGENET_AGENT_PID"
# Starts a line of a node's log that the launcher is to print on stdout, without the mark.
RESULT_MARK = "fastimagenet-result "
# A file in a RUN on S3 that says why a job failed, written by instances that are about to shut down.
LAST_FAILURE = "last-failure.txt"
# By the kind of outcome. srun gives the highest of its tasks' statuses, so the one that should decide is the highest.
EXIT_STATUSES = {"finished": 0, "lost": LostPeerError.status, "stopped": StoppedError.status, "error": 78}

# Compressed contents, by the folder that they are imported from, in the order of sys.path, and then by name.
UserFiles = dict[str, dict[str, str]]


class _Message(BaseModel, extra="forbid", defer_build=True):
    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def as_line(self) -> str:
        """Return one line. pydantic's own JSON cannot hold a path that is not UTF-8."""
        return json.dumps(self.model_dump(), separators=(",", ":"))


class Job(_Message):
    # What the ranks do
    command: Literal["train", "doctor"] = "train"
    data: str = ""
    run: str = ""  # the doctor writes none, and this only names its job
    schedule: str = ""
    overrides: Sequence[str] | None = None
    epochs: int | None = None
    seed: int | None = None
    options: Options = Field(default_factory=Options)
    seconds: float | None = None  # this and the next two are the doctor's
    as_json: bool = False
    marked: bool = False

    # On each machine
    gpus: int | None = None  # with neither this nor procs, all that it has
    procs: int | None = None
    max_restarts: int = DEFAULT_RESTARTS

    # For other machines, which do not have the user's files
    recipe: str = ""  # TOML, in place of schedule, overrides and epochs
    user_files: UserFiles = {}
    port: int = 0
    env: dict[str, str] = {}
    seconds_after_usr1: int | None = None  # for saving, where that signal announces a time limit

    # For rented machines
    seconds_allowed: int | None = None  # after which it saves and stops
    mark_when_over: str | None = None  # a file to create
    mark_only_when_finished: bool = False
    first_address_file: str | None = None  # gets the first machine's address, and stays empty on that machine

    def with_options(self, **changes: Any) -> Self:
        return self.but(options=self.options.model_copy(update=changes))

    def arguments(self) -> list[str]:
        """Return the words after `train --device=...`. A rank runs what a user could type, and run.json records it."""
        values: dict[str, Any] = {"schedule": self.schedule or None, "set": self.overrides, "epochs": self.epochs}
        if self.command == "train":
            values |= {"seed": self.seed, "out": self.run}
        else:
            values |= {"seconds": self.seconds, "json": self.as_json or None, "marked": self.marked or None}
        values |= self.options.model_dump(exclude={"device"}, exclude_defaults=True)
        return [*_as_flags(values), *(["--", self.data] if self.data else [])]


def _as_flags(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, bool):
            yield flag_of(name, "--" if value else "--no-")
        elif value is not None:
            yield from (f"{flag_of(name)}={each}" for each in (value if isinstance(value, list | tuple) else [value]))


def seconds_to_stop(timeout: int) -> int:
    """How long ranks may take to save and stop. Most that are stuck end themselves sooner, and say where they were."""
    return 2 * timeout


def job_name(run: str) -> str:
    """Return a name for a run folder that is safe in schedulers, tags and file names."""
    return "fastimagenet-" + hashlib.sha256(run.rstrip("/").encode(errors="surrogateescape")).hexdigest()[:12]


class NodePlace(_Message):
    """One machine's place in a job. By default it is alone, on loopback, since its own name often fails to resolve."""

    machines: int = 1
    first: bool = True
    address: str = "127.0.0.1"  # of the first machine
    own_address: str = "127.0.0.1"  # on the route to that
    peer: str | None = None  # another machine, whose route tells the first one its own interface


class Outcome(_Message):
    """How a job ended on one machine."""

    kind: Literal["finished", "error", "lost", "stopped"]
    message: str = ""
    time: float = 0.0
    has_spot_notice: bool = False  # the machine is about to be taken back

    def raise_unless_finished(self) -> None:
        if self.kind != "finished":
            raise {"error": UserError, "lost": LostPeerError, "stopped": StoppedError}[self.kind](self.message)


class StatusRow(NamedTuple):
    """A row of `launch status`."""

    host: str
    state: str
    detail: str


# The kind that best explains a failure comes first. The user has to fix an `error`. A rank that asks for a `restart`
# always gets one. A restart may cure a `crash`, and a `secondary` failure, which another rank's has caused.
FailureKind = Literal["error", "stopped", "restart", "crash", "secondary"]
_KINDS: dict[type, FailureKind] = {
    StoppedError: "stopped",
    RestartError: "restart",
    TransientError: "crash",
    LostPeerError: "secondary",
}


class RankFailure(NamedTuple):
    """How a rank ended. The launcher shows one of these, where each rank would otherwise print its own."""

    message: str
    kind: FailureKind
    time: float = 0.0


def launching_agent() -> int | None:
    """The id of our launcher's process, if that is what started this one."""
    return int(os.environ[AGENT_VARIABLE]) if AGENT_VARIABLE in os.environ and under_torchrun() else None


def report_to_agent(error: Exception) -> None:
    """Leave a `RankFailure` in the file that torchrun's agent reads when this rank has ended."""
    if message := explain(error):
        failure = RankFailure(message, _KINDS.get(type(error), "error"), time.time())
    else:
        trace = "".join(traceback.format_exception(error)).rstrip()
        failure = RankFailure(f"{rank_and_host()} failed:\n{trace}", "crash", time.time())
    path = Path(os.environ["TORCHELASTIC_ERROR_FILE"])
    # torchrun may end this process at any moment, and fails on half a file.
    partial = path.with_suffix(".partial")
    partial.write_text(
        json.dumps({"message": failure.message, "timestamp": int(failure.time), "fastimagenet": failure})
    )
    partial.replace(path)
