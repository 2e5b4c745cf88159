"""One stage of the check: its processes, its time limit, its log and its figures."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

LIMIT_SECONDS = 460
DESCRIBE_GPU = """
import json, torch
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
print(json.dumps({"gpu": gpu, "gpus": torch.cuda.device_count(), "torch": torch.__version__}))
"""


class Process:
    """A Python process with all that it starts. Its output goes to the stage's log, line by line."""

    def __init__(self, stage: "Stage", label: str, arguments: list[str], environment: dict[str, str]) -> None:
        self._stage, self._label, self.lines = stage, label, []
        stage.say(f"[{label}] python {shlex.join(arguments)}")
        self.popen = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def wait(self, seconds: float = LIMIT_SECONDS) -> int | None:
        """Return its exit status, or None if it ran out of time and was killed."""
        try:
            status = self.popen.wait(max(min(seconds, self._stage.seconds_left), 0))
        except subprocess.TimeoutExpired:
            self._stage.say(f"[{self._label}] Stopped, since it ran out of time.")
            status = None
        self.kill()
        self._reader.join(5)
        return status

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)

    def _read(self) -> None:
        for line in self.popen.stdout:
            self.lines.append(line.rstrip("\n"))
            self._stage.say(f"[{self._label}] {self.lines[-1]}")


class Stage:
    def __init__(self, name: str, results: Path, scratch: Path, data: Path, dry_run: bool) -> None:
        self.name, self.scratch, self.data, self.dry_run = name, scratch / name, data, dry_run
        self.verdicts: dict[str, bool] = {}
        self._results, self._lock, self._processes = results, threading.Lock(), []
        self._figures: dict[str, Any] = {"rehearsal": dry_run, "finished": False, "verdicts": self.verdicts}
        self._started = time.monotonic()

    def __enter__(self) -> Self:
        described = subprocess.run([sys.executable, "-c", DESCRIBE_GPU], stdout=subprocess.PIPE, check=True)
        machine = json.loads(described.stdout)
        if not machine["gpu"]:
            sys.exit(f"Not measured: torch {machine['torch']} sees no GPU. REHEARSE=1 runs the stages without one.")
        self.gpu = machine["gpu"]
        self.scratch.mkdir(exist_ok=True)
        self._results.mkdir(parents=True, exist_ok=True)
        self._log = (self._results / f"{self.name}.log").open("w")
        self.say(f"\n== Stage {self.name}, on {machine['gpus']} x {self.gpu} with torch {machine['torch']}")
        self.record(**machine)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> bool:
        for process in self._processes:
            process.kill()
        if crashed := isinstance(error, Exception):  # the later stages can still run
            self.say("".join(traceback.format_exception(error)))
            self.judge("the stage runs to its end", False)
        self.record(finished=kind is None, seconds=round(time.monotonic() - self._started))
        return crashed

    @property
    def seconds_left(self) -> float:
        return self._started + LIMIT_SECONDS - time.monotonic()

    def say(self, line: str) -> None:
        with self._lock:
            for stream in (sys.stdout, self._log):
                print(line, file=stream, flush=True)

    def record(self, **figures: Any) -> None:
        """Write `figures` beside those of the other stages."""
        path = self._results / "figures.json"
        with self._lock:
            self._figures |= figures
            everything = json.loads(path.read_text()) if path.exists() else {}
            path.with_suffix(".partial").write_text(json.dumps(everything | {self.name: self._figures}, indent=1))
            path.with_suffix(".partial").replace(path)

    def judge(self, what: str, ok: object) -> bool:
        with self._lock:
            self.verdicts[what] = bool(ok)
        self.say(f"{'ok' if ok else 'FAILED'}: {what}")
        self.record()
        return bool(ok)

    def start(self, label: str, *arguments: object, **environment: str) -> Process:
        self._processes.append(process := Process(self, label, list(map(str, arguments)), environment))
        return process

    def run(self, label: str, *arguments: object) -> bool:
        return self.judge(label, self.start(label, *arguments).wait() == 0)

    def measure(self, benchmark: str, *arguments: object, label: str = "") -> Any:
        """Run a benchmark, and record and return the figures that it has written, even if it then failed."""
        label = label or benchmark
        output = self.scratch / f"{label}.json"
        self.run(label, "-m", f"benchmarks.{benchmark}", *arguments, f"--json={output}")
        self.record(**{label: (figures := json.loads(output.read_text()) if output.exists() else None)})
        return figures
