"""The machines that a job runs on, and following its logs on them."""

import contextlib
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from fastimagenet.errors import LostPeerError, UserError, printable, some_of
from fastimagenet.launchers.config import Ssh
from fastimagenet.launchers.job import RESULT_MARK, Outcome
from fastimagenet.launchers.ssh import Host, UnreachableError, on_each

log = logging.getLogger(__name__)

_printing = threading.Lock()


class Fleet:
    is_rented = False  # giving up on rented machines wastes them, so even the first start is tried again

    def __init__(self, hosts: Sequence[Host], wait_seconds: float) -> None:
        self.hosts = list(hosts)
        self.wait_seconds = wait_seconds

    @classmethod
    def listed(cls, cluster: Ssh) -> "Fleet":
        hosts = [
            Host(name, name, tuple(cluster.command), tuple(cluster.ssh_options), None if number else cluster.address)
            for number, name in enumerate(cluster.hosts)
        ]
        return cls(hosts, cluster.wait_seconds)

    def prepare(self) -> None:
        """Make `hosts` ready for a job."""

    def run_on_hosts(self, run: str) -> str:
        """Return where the hosts keep the user's RUN."""
        return run

    def is_gone(self, host: Host) -> bool:
        """Whether `host` is known never to come back, which makes waiting for it pointless."""
        return False

    def are_booting(self, hosts: Sequence[Host]) -> bool:
        return False

    def give_up(self, hosts: Sequence[Host]) -> None:
        self.hosts = [host for host in self.hosts if host not in hosts]

    def seconds_left(self) -> int | None:
        """How long a job may still run on these machines."""
        return None

    def recover(self, ranks: int, processes_each: int) -> None:
        """After a loss: wait for the silent hosts, and go on without them if that still trains the same model."""
        if not (silent := self.wait_for(self.hosts)):
            return
        names = some_of(host.name for host in silent)
        left = [host for host in self.hosts if host not in silent]
        if not left or ranks % (len(left) * processes_each):
            raise LostPeerError(
                f"{names} did not come back within {self.wait_seconds} s, and the other hosts' processes do not divide "
                f"the recipe's {ranks} ranks. Run the same command when it is back, or change the hosts."
            )
        log.warning("Going on without %s, which did not come back within %d s.", names, self.wait_seconds)
        self.give_up(list(silent))

    def wait_for(self, hosts: Sequence[Host]) -> dict[Host, UnreachableError]:
        """Wait up to `wait_seconds` for ssh to reach `hosts`. Return those that it does not reach, with the reasons."""
        waiting = list(hosts)
        deadline = time.monotonic() + self.wait_seconds
        said = False
        while True:
            silent = {
                host: each for host, each in on_each(waiting, Host.ping).items() if isinstance(each, UnreachableError)
            }
            if all(map(self.is_gone, waiting := list(silent))):
                return silent
            if self.are_booting(waiting):
                deadline = time.monotonic() + self.wait_seconds
            if time.monotonic() > deadline:
                return silent
            if not said:
                log.info("Waiting for %s to answer.", some_of(host.name for host in silent))
            said = True
            time.sleep(1)


class LogFollower:
    def __init__(self, fleet: Fleet, run: str, offsets: Mapping[Host, int], *, wait: bool = True) -> None:
        """Starts printing each host's log from its offset on; without `wait`, only as far as it goes now."""
        self._fleet = fleet
        self._run = run
        self._wait = wait
        self._ended: queue.Queue[tuple[Host, Outcome | None]] = queue.Queue()
        self._abandoned = threading.Event()
        self._following = set(offsets)
        self.outcomes: dict[Host, Outcome] = {}
        for host, offset in offsets.items():
            threading.Thread(target=self._report, args=(host, offset), daemon=True).start()

    def until(self, enough: Callable[[Outcome], bool] = lambda _: False, seconds: float | None = None) -> None:
        """Wait until every host's job is over, or one's outcome is `enough`, or none has ended for `seconds`."""
        with contextlib.suppress(queue.Empty):
            while self._following:
                host, outcome = self._ended.get(timeout=seconds)
                self._following.remove(host)
                if outcome:
                    self.outcomes[host] = outcome
                    if enough(outcome):
                        return

    def abandon(self) -> None:
        """Give up on the hosts that have not reported."""
        self._abandoned.set()
        for host in self._following:
            self.outcomes[host] = Outcome(kind="lost", message="It does not answer.")

    def _report(self, host: Host, offset: int) -> None:
        outcome: Outcome | None = Outcome(kind="error", message="Following its log failed; the traceback is above.")
        try:
            outcome = self._follow(host, offset)
        finally:
            self._ended.put((host, outcome))

    def _follow(self, host: Host, offset: int) -> Outcome | None:
        heard = time.monotonic()
        # The job does not need this connection, so a laptop's passing loss of network must not end it.
        while not self._abandoned.is_set():
            try:
                with host.request("follow", run=self._run, offset=offset, wait=self._wait) as remote:
                    while not (reply := remote.reply()).get("ended") and not self._abandoned.is_set():
                        offset = reply["offset"]
                        heard = time.monotonic()
                        for line in reply["lines"]:
                            print_line(host.name, line)
                return Outcome.model_validate(reply["outcome"]) if reply.get("outcome") else None
            except UserError as error:
                waited = time.monotonic() - heard
                if not self._wait or waited > self._fleet.wait_seconds or self._fleet.is_gone(host):
                    return Outcome(kind="lost", message=str(error))
                if waited < 20:
                    print_line(host.name, "The connection broke; trying again.")
                time.sleep(3)
        return None


def print_line(host: str, line: str) -> None:
    """Print a line of a host's log. The table and the doctor's report go to stdout, as on one machine."""
    with _printing, contextlib.suppress(OSError):  # the terminal may have been closed
        if line.startswith(("~~", RESULT_MARK)):
            print(printable(line.removeprefix(RESULT_MARK)), flush=True)
        else:
            print(printable(f"[{host}] {line}"), file=sys.stderr, flush=True)
