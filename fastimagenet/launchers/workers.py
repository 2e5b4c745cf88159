"""What passes between our launcher and the processes that torchrun's agent starts for it."""

import json
import os
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from fastimagenet.distributed.ranks import DEFAULT_TIMEOUT, rank_and_host, under_torchrun
from fastimagenet.errors import LostPeerError, RestartError, StoppedError, TransientError, explain
from fastimagenet.utils.limits import available_cpus

AGENT_VARIABLE = "FASTIMAGENET_AGENT_PID"
# Starts a line of a node's log that the launcher is to print on stdout, without the mark.
RESULT_MARK = "fastimagenet-result "
DEFAULT_RESTARTS = 3


@dataclass(frozen=True)
class Group:
    """One machine's ranks, and how they meet those of the others. The defaults are for a machine by itself."""

    command: Sequence[str]  # each rank's arguments to `fastimagenet`
    processes: int
    on_gpus: bool
    max_restarts: int = DEFAULT_RESTARTS
    timeout: int = DEFAULT_TIMEOUT
    seconds_after_usr1: int | None = None  # for saving, where that signal announces a time limit
    machines: int = 1
    # Loopback, since a machine's own name often fails to resolve.
    address: str = "127.0.0.1"
    port: int = 0
    own_address: str = "127.0.0.1"
    hosts_rendezvous: bool = True
    name: str = "fastimagenet"  # keeps out the machines of another job that has the same port
    import_first: Sequence[str] = ()  # folders that come before all others on the ranks' sys.path

    def environment(self) -> dict[str, str]:
        """Defaults for the ranks; the user's own settings win."""
        # Beside a GPU the cores belong to the loader; torch's own threads would only spin on them.
        return {"OMP_NUM_THREADS": str(1 if self.on_gpus else max(1, available_cpus() // self.processes))}


def seconds_to_stop(timeout: int) -> int:
    """How long ranks may take to save and stop. Most that are stuck end themselves sooner, and say where they were."""
    return 2 * timeout


def launching_agent() -> int | None:
    """The id of our launcher's process, if that is what started this one."""
    return int(os.environ[AGENT_VARIABLE]) if AGENT_VARIABLE in os.environ and under_torchrun() else None


@dataclass(frozen=True)
class WorkerFailure:
    """How a rank ended. The launcher shows one of these, where each rank would otherwise print its own.

    The user has to fix an `error`. A restart may cure a `crash`, and an `echo`, which is a failure caused by another
    rank's. A rank that asks for a `restart` always gets one.
    """

    message: str
    kind: Literal["error", "stopped", "restart", "crash", "echo"]
    time: float = field(default_factory=time.time)

    @classmethod
    def from_error(cls, error: Exception) -> "WorkerFailure":
        if message := explain(error):
            kinds: dict[type, Any] = {
                StoppedError: "stopped",
                RestartError: "restart",
                TransientError: "crash",
                LostPeerError: "echo",
            }
            return cls(message, kinds.get(type(error), "error"))
        return cls(f"{rank_and_host()} failed:\n{''.join(traceback.format_exception(error)).rstrip()}", "crash")

    def report(self) -> None:
        content = {"message": self.message, "timestamp": int(self.time), "fastimagenet": asdict(self)}
        path = Path(os.environ["TORCHELASTIC_ERROR_FILE"])
        # torchrun may end this process at any moment, and fails on half a file.
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(content))
        partial.replace(path)

    @classmethod
    def from_torchrun(cls, error_file: dict[str, Any]) -> "WorkerFailure | None":
        return cls(**error_file["fastimagenet"]) if "fastimagenet" in error_file else None
