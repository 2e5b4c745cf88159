"""Following a job's logs on all its hosts, until it is over."""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping

from fastimagenet.errors import UserError, printable
from fastimagenet.launchers.fleet import Fleet
from fastimagenet.launchers.job import Outcome
from fastimagenet.launchers.ssh import Host
from fastimagenet.launchers.workers import RESULT_MARK

_printing = threading.Lock()


def print_line(host: str, line: str) -> None:
    """Print a line of a host's log. The table and the doctor's report go to stdout, as on one machine."""
    with _printing, contextlib.suppress(OSError):  # the terminal may have been closed
        if line.startswith(("~~", RESULT_MARK)):
            print(printable(line.removeprefix(RESULT_MARK)), flush=True)
        else:
            print(printable(f"[{host}] {line}"), file=sys.stderr, flush=True)


class LogFollower:
    def __init__(self, fleet: Fleet, run: str, offsets: Mapping[Host, int], *, wait: bool = True) -> None:
        """Starts printing each host's log from its offset on; without `wait`, only as far as it goes now."""
        self._fleet, self._run, self._wait = fleet, run, wait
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
                        offset, heard = reply["offset"], time.monotonic()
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
