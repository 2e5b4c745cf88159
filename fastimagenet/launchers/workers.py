"""What passes between our launcher and the processes that torchrun starts for it."""

import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

AGENT_VARIABLE = "FASTIMAGENET_AGENT_PID"


def launching_agent() -> int | None:
    """The id of our launcher's process, if that is what started this one."""
    return int(os.environ[AGENT_VARIABLE]) if AGENT_VARIABLE in os.environ and "RANK" in os.environ else None


@dataclass(frozen=True)
class WorkerFailure:
    """A worker's error. The launcher shows one of these, where each worker would otherwise print its own."""

    message: str
    echo: bool = False  # of another worker's failure
    time: float = field(default_factory=time.time)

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
