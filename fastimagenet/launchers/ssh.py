"""A node, reached through the system's ssh with the user's own config, keys and host-key checking."""

import functools
import json
import logging
import random
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fastimagenet.errors import TransientError, UserError, printable, some_of
from fastimagenet.launchers.code import code_version
from fastimagenet.launchers.node_requests import MARKER, receive_run, send_run

log = logging.getLogger(__name__)

Value = TypeVar("Value")
Problems = list[tuple["Host", str | UserError]]
# Never a prompt, and a dead link is noticed in 15 s. The user's ssh_options come first, and so win.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3")
ANSWER_SECONDS = 120
PATIENCE_SECONDS = 60
_SSH_FAILED = 255
_NOT_FOUND = 127
# By default sshd drops connections at random while ten are logging in (MaxStartups), and a jump host gets them all.
LOGINS_AT_ONCE = 8
_LOGGED_IN = "fastimagenet-logged-in"
# Other users' logins count too. UNKNOWN is a host behind a jump host, which ssh names after any failure there.
_DROPPED = re.compile(r"Connection (closed|reset) by (?!UNKNOWN)\S+ port")
_PAUSES_AFTER_DROPS = (0.5, 1, 1, 2, 2, 4, 4)
_logins: dict[str, threading.Semaphore] = {}  # for each machine that ssh connects to first
_running: dict[int, subprocess.Popen[bytes]] = {}  # each thread's latest ssh
_thread = threading.local()  # under `on_each`, its `abandoned` is set once nobody waits for its work
# These requests change nothing on a host, so a dry run can really send them.
_CHECKS = ("status", "check", "listen", "probe")


class UnreachableError(TransientError):
    pass


@dataclass(frozen=True)
class Host:
    name: str  # in logs
    target: str  # for ssh
    command: Sequence[str]  # that runs fastimagenet there
    ssh_options: Sequence[str] = ()
    address: str | None = None  # at which the other nodes reach it, if that is known

    def ssh_command(self, words: Sequence[str]) -> list[str]:
        options = (word for option in _OPTIONS for word in ("-o", option))
        remote = f"echo {_LOGGED_IN} && {shlex.join(words)}"
        return ["ssh", "-T", *self.ssh_options, *options, "--", self.target, remote]

    def node_command(self, verb: str) -> list[str]:
        # Quoting would disarm the tilde, and commands start in the home folder anyway.
        program, *rest = self.command
        return ["./" + program[2:] if program.startswith("~/") else program, *rest, "launch", "node", verb]

    def ping(self) -> None:
        with self.run(["true"], seconds=30) as remote:
            remote.finish()

    def ask(self, verb: str, seconds: float | None = ANSWER_SECONDS, **request: Any) -> dict[str, Any]:
        with self.request(verb, seconds, **request) as remote:
            return remote.reply()

    def send_run(self, root: Path, run: str) -> None:
        """Copy the run folder `root` to `run` on the host."""
        with self.request("receive", run=run) as remote:
            with suppress(BrokenPipeError):  # the reply says why
                send_run(root, remote.input)
            remote.end_input()
            remote.reply()

    def fetch_run(self, run: str, root: Path) -> None:
        with self.request("send", run=run) as remote:
            remote.reply()
            receive_run(root, remote.output)

    @contextmanager
    def request(self, verb: str, seconds: float | None = None, **request: Any) -> Iterator["RemoteCommand"]:
        with self.run(self.node_command(verb), seconds) as remote:
            remote.send(json.dumps({"host": self.name, **request}).encode() + b"\n")
            yield remote

    @contextmanager
    def run(self, words: Sequence[str], seconds: float | None) -> Iterator["RemoteCommand"]:
        """Run the command `words` on the host, and kill it after `seconds`."""
        command = self.ssh_command(words)
        logins = _logins.setdefault(_first_hop(*command[:-1]), threading.Semaphore(LOGINS_AT_ONCE))
        for pause in (*_PAUSES_AFTER_DROPS, None):
            with ExitStack() as connection:
                with logins:
                    remote = connection.enter_context(closing(RemoteCommand(command)))
                    remote.kill_after(seconds or ANSWER_SECONDS)
                    logged_in = any(line.rstrip().endswith(_LOGGED_IN.encode()) for line in remote.output)
                if logged_in:
                    remote.kill_after(seconds)
                    yield remote
                    return
                failure = remote.failure()
            if not (pause and _DROPPED.search(str(failure))):
                raise failure
            time.sleep(pause * random.uniform(0.5, 1.5))


@functools.cache
def _first_hop(*ssh_words: str) -> str:
    """Return what names the jump host or proxy in the user's config for a host, or else the host."""
    settings = subprocess.run(["ssh", "-G", *ssh_words[1:]], stdin=subprocess.DEVNULL, capture_output=True).stdout
    proxy = re.search(r"^proxy(?:jump|command) ([^,\n]+)", settings.decode(errors="replace"), re.MULTILINE)
    return proxy[1] if proxy else ssh_words[-1]


class RemoteCommand:
    """One ssh process."""

    def __init__(self, command: Sequence[str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        # In a session of its own, so that Ctrl-C reaches the launcher alone, which then stops the nodes.
        self._process = process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, start_new_session=True
        )
        _running[threading.get_ident()] = process
        if hasattr(_thread, "abandoned") and _thread.abandoned.is_set():  # while it waited for its turn
            process.kill()
        assert process.stdin and process.stdout
        self.input = process.stdin
        self.output = process.stdout
        self._timer: threading.Timer | None = None

    def kill_after(self, seconds: float | None) -> None:
        """Replace the time limit. None is no limit."""
        if self._timer:
            self._timer.cancel()
        if seconds:
            self._timer = threading.Timer(seconds, self._process.kill)
            self._timer.daemon = True
            self._timer.start()

    def send(self, content: bytes) -> None:
        try:
            self.input.write(content)
            self.input.flush()
        except BrokenPipeError:
            raise self.failure() from None

    def end_input(self) -> None:
        with suppress(BrokenPipeError):  # the command has ended, and reading from it will say why
            self.input.close()

    def reply(self) -> dict[str, Any]:
        for line in self.output:
            if line.startswith(MARKER.encode()):
                content = json.loads(line.removeprefix(MARKER.encode()))
                if "error" in content:
                    raise (TransientError if content.get("transient") else UserError)(content["error"])
                if "seconds_to_save" not in content:
                    return content
                self.kill_after(content["seconds_to_save"] + ANSWER_SECONDS)
        raise self.failure()

    def finish(self) -> str:
        """Wait for the command, which must succeed, and return what it printed."""
        self.end_input()
        printed = self.output.read()
        if self._process.wait():
            raise self.failure()
        return printed.decode(errors="replace")

    def failure(self) -> UserError:
        self.end_input()
        code = self._process.wait()
        self._errors.seek(0)
        said = " ".join(self._errors.read().decode(errors="replace").strip().splitlines()[-3:]).replace("Error: ", "")
        if code < 0:
            return UnreachableError("It did not answer in time. Check the machine.")
        if code == _SSH_FAILED:
            return UnreachableError(
                f"ssh failed: {said.rstrip('.') or 'the connection broke'}. Check that plain ssh gets in unprompted."
            )
        if code == _NOT_FOUND:
            return UserError(f"{said}. Install fastimagenet there, and set `command` to its full path.")
        return UserError(f"The command there ended with status {code}: {said}")

    def close(self) -> None:
        self.kill_after(None)
        self._process.kill()
        self._process.wait()
        self.end_input()
        self.output.close()
        self._errors.close()


def on_each(hosts: Iterable[Host], work: Callable[[Host], Value]) -> dict[Host, Value | UserError]:
    """Do `work` on all hosts at once. A host's error is returned as its result, so that all can be reported."""

    def attempt(host: Host) -> Value | UserError:
        _thread.abandoned = abandoned
        threads.add(threading.get_ident())
        try:
            return work(host)
        except UserError as error:
            return error

    pool = ThreadPoolExecutor(256)
    threads = set[int]()
    abandoned = threading.Event()
    try:
        asked = {pool.submit(attempt, host): host for host in hosts}
        while waiting := wait(asked, PATIENCE_SECONDS).not_done:
            log.info("Still waiting for %s.", some_of(asked[each].name for each in waiting))
        return {host: each.result() for each, host in asked.items()}
    finally:
        # Ctrl-C must not wait for a long staging or installation.
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)
        for thread in threads & _running.keys():
            _running.pop(thread).kill()


def on_all(hosts: Iterable[Host], work: Callable[[Host], Value]) -> dict[Host, Value]:
    """Do `work` on all hosts at once, and raise if any fails."""
    results = on_each(hosts, work)
    if problems := errors_among(results):
        raise as_one_error(problems)
    return answers_among(results)


def errors_among(results: Mapping[Host, object]) -> Problems:
    return [(host, each) for host, each in results.items() if isinstance(each, UserError)]


def answers_among(results: Mapping[Host, Value | UserError]) -> dict[Host, Value]:
    return {host: each for host, each in results.items() if not isinstance(each, UserError)}


def as_one_error(problems: Problems, heading: str = "") -> UserError:
    """Return an error with a line for each problem. It is transient if any of them is."""
    kind = TransientError if any(isinstance(problem, TransientError) for _, problem in problems) else UserError
    return kind(heading + "\n".join(f"{host.name}: {problem}" for host, problem in problems))


@contextmanager
def only_warnings() -> Iterator[None]:
    """While open, only warnings are logged, since the other messages would report things that did not happen."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def dry_run_hosts(hosts: Sequence[Host]) -> list[Host]:
    """Return stand-ins for `hosts`. They pass the checks on to the real ones, unless ssh reaches none of those."""
    silences = [*on_each(hosts, Host.ping).values()] if shutil.which("ssh") else ["There is no ssh here."]
    if all(silences):
        log.warning("The hosts and their data were not checked, because none answers. %s", silences[0])
    return [DryRunHost(**vars(host), real=None if all(silences) else host) for host in hosts]


@dataclass(frozen=True)
class DryRunHost(Host):
    """Prints each command, and passes on to the `real` host only the requests that change nothing."""

    real: Host | None = None
    asked: set[str] = field(default_factory=set, compare=False)

    @contextmanager
    def request(self, verb: str, seconds: float | None = None, **request: Any) -> Iterator[Any]:
        self.asked.add(verb)
        if verb == "start" and request["place"]["first"]:
            job = {key: value for key, value in request["job"].items() if key != "user_files"}
            _print(f"# Each host reads this job from stdin: {json.dumps(job, separators=(',', ':'))}")
        with self.run(self.node_command(verb), seconds) as unsent:
            if self.real and verb in _CHECKS and "start" not in self.asked:
                with self.real.request(verb, seconds, **request) as remote:
                    yield remote
            else:
                yield unsent

    @contextmanager
    def run(self, words: Sequence[str], seconds: float | None) -> Iterator[Any]:
        _print(shlex.join(self.ssh_command(words)))
        yield _Unsent(has_trained="start" in self.asked)

    def send_run(self, root: Path, run: str) -> None:
        self.ask("receive")

    def fetch_run(self, run: str, root: Path) -> None:
        self.ask("send")


@dataclass
class _Unsent:
    """A command that was only printed. It answers every request as a sound host would."""

    has_trained: bool

    def send(self, content: bytes) -> None:
        pass

    def finish(self) -> str:
        return ""

    def reply(self) -> dict[str, Any]:
        facts = {"version": code_version(), "problems": [], "gpus": sys.maxsize}
        progress = [sys.maxsize] if self.has_trained else None
        status = {"running": False, "cancelled": False, "identity": None, "progress": progress}
        return {**facts, **status, "offset": 0, "ended": True, "outcome": {"kind": "finished"}}


def _print(line: str) -> None:
    sys.stdout.write(f"{printable(line)}\n")  # in one piece, since each host has a thread
