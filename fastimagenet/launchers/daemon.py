"""A job on one node. It runs apart from the ssh connection that started it, so it outlives the launcher."""

import contextlib
import fcntl
import hashlib
import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import IO, Any

import psutil

from fastimagenet.errors import TransientError, UserError
from fastimagenet.launchers.job import Job, Outcome, job_name, seconds_to_stop
from fastimagenet.utils.files import state_folder, write_atomically

# For an agent to end once its ranks have. One that is still looking for the other machines heeds no signal.
STOP_SECONDS = 40


class Daemon:
    def __init__(self, run: str, host: str) -> None:
        """`host` is this node's name to the launcher, which tells apart nodes that share a home folder."""
        self.folder = state_folder() / job_name(run) / hashlib.sha256(host.encode()).hexdigest()[:12]
        self._log = self.folder / "log"
        self._outcome = self.folder / "outcome.json"
        self._pid = self.folder / "pid"
        self._timeout = self.folder / "timeout"  # the job's
        self.cancelled = self.folder / "cancelled"  # there once the user has stopped the job
        self.told_to_stop = self.folder / "told-to-stop"  # by a launcher, which may be about to start it again

    def start(self, request: dict[str, Any]) -> int:
        """Hand `request` to a new `fastimagenet launch node run`. Return where in the log its output begins."""
        with self._lock() as lock:
            if lock is None:
                raise UserError("This run is already going here. See `launch status`, or end it with `launch stop`.")
            for note in (self._outcome, self.cancelled, self.told_to_stop):
                note.unlink(missing_ok=True)
            write_atomically(self._timeout, str(Job.model_validate(request["job"]).options.timeout))
            with self._log.open("ab") as log:
                offset = log.tell()
                process = subprocess.Popen(
                    [sys.executable, "-u", "-m", "fastimagenet", "launch", "node", "run"],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],  # it holds the lock for as long as it lives
                    start_new_session=True,
                )
            write_atomically(self._pid, str(process.pid))
        assert process.stdin
        with process.stdin:
            process.stdin.write(json.dumps(request).encode())
        return offset

    def running(self) -> bool:
        if not self.folder.exists():  # so that a dry run leaves no folder behind
            return False
        with self._lock(fcntl.LOCK_SH) as lock:
            return lock is None

    def record(self, outcome: Outcome) -> None:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(self._outcome, outcome.as_line())

    def outcome(self) -> Outcome | None:
        """How the job ended; None while it runs, or if it never has."""
        if self.running() or not self._pid.exists():
            return None
        with contextlib.suppress(FileNotFoundError, ValueError):  # a damaged record tells no more than none
            return Outcome.model_validate(json.loads(self._outcome.read_bytes()))
        return Outcome(kind="lost", message="Its job vanished: the machine restarted, or the job was killed.")

    def lines(self, offset: int) -> Iterator[tuple[int, str]]:
        """The log's whole lines from `offset` on, each with the offset after it."""
        if self._log.exists():
            with self._log.open("rb") as log:
                log.seek(offset)
                while (line := log.readline()).endswith(b"\n"):
                    yield log.tell(), line[:-1].decode(errors="replace")

    def seconds_to_save(self) -> int:
        return seconds_to_stop(int(self._timeout.read_text())) if self._timeout.exists() else 0

    def stop(self, seconds_to_save: int = 0) -> None:
        """Ask the job to save and stop, and see that nothing of it is left."""
        if not self.running():
            return
        self.told_to_stop.touch()
        with contextlib.suppress(psutil.NoSuchProcess):
            agent = psutil.Process(int(self._pid.read_text()))
            ranks = agent.children()
            family = [agent, *agent.children(recursive=True)]
            agent.send_signal(signal.SIGTERM)
            psutil.wait_procs(ranks, seconds_to_save)
            self._ends_in_time()
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        if not self._ends_in_time():
            raise TransientError("Its job was killed and has not ended. Check the machine's disks and GPUs.")
        if not self._outcome.exists():  # it was still starting, or had to be killed
            self.record(Outcome(kind="stopped", time=time.time()))

    def _ends_in_time(self) -> bool:
        deadline = time.monotonic() + STOP_SECONDS
        while self.running() and time.monotonic() < deadline:
            time.sleep(0.1)
        return not self.running()

    @contextlib.contextmanager
    def _lock(self, mode: int = fcntl.LOCK_EX) -> Iterator[IO[bytes] | None]:
        """Yield the lock file, or None if a job holds it."""
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (self.folder / "lock").open("a+b") as lock:
            # Those who only look hold it for an instant, and must not keep a job from starting.
            for _ in range(10 if mode == fcntl.LOCK_EX else 1):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, mode | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
            else:
                yield None
                return
            yield lock
