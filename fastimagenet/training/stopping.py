"""Stopping a run: on a signal, on EC2's notice that it takes the machine back, or when nothing moves."""

import http.client
import json
import logging
import os
import platform
import signal
import sys
import threading
import time
import traceback
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from fastimagenet.distributed.ranks import rank_and_host

POLL_SECONDS = 5.0  # for a notice, as AWS advises
TIMEOUT_SECONDS = 2.0

log = logging.getLogger(__name__)


def stop_signals() -> list[signal.Signals]:
    """A closed terminal is a request to stop too, except under nohup."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *hang_up]


class StopRequest:
    """While open, a stop signal only sets `asked`, so that the ranks can agree on a step at which to save."""

    def __init__(self) -> None:
        self.asked = False
        self.reason = ""
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in stop_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def ask(self, reason: str) -> None:
        self.reason = reason
        self.asked = True

    def _note(self, number: int, _: object) -> None:
        if self.asked and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C means now
        self.asked = True


class Watchdog:
    """Says where a process is that has not called `beat` for `seconds`, and while armed, if `may_exit`, also ends it.

    A collective has its own timeout. This is for the rest: a hung disk, device or network of the user's.
    """

    def __init__(self, seconds: float, may_exit: bool) -> None:
        self._seconds = seconds
        self._may_exit = may_exit
        self._closed = threading.Event()
        self._watched = threading.get_ident()
        self._fatal = False  # staging and compiling may take any time
        self.beat()

    @contextmanager
    def armed(self) -> Iterator[None]:
        self.beat()
        self._fatal = self._may_exit
        try:
            yield
        finally:
            self._fatal = False

    def beat(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def __enter__(self) -> Self:
        self.beat()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(self._seconds / 20):
            if time.monotonic() > self._deadline:
                where = "".join(traceback.format_stack(sys._current_frames()[self._watched], limit=6))
                if not self._fatal:
                    log.warning("No progress for %.0f s. Still at:\n%s", self._seconds, where)
                    self.beat()
                    continue
                log.critical(
                    "%s has made no progress for %.0f s, and is ending. If steps really take that long, "
                    "raise --timeout. It was at:\n%s",
                    *(rank_and_host(), self._seconds, where),
                )
                os._exit(1)  # the stuck thread cannot be made to raise


class MetadataError(Exception):
    pass


def metadata_address() -> str:
    """Return the instance metadata service's address, by the variables that AWS's own libraries read."""
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise MetadataError("AWS_EC2_METADATA_DISABLED is true")
    ipv6 = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", "").lower() == "ipv6"
    default = "http://[fd00:ec2::254]" if ipv6 else "http://169.254.169.254"
    return (os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or default).rstrip("/")


def interruption_time() -> str | None:
    """Return when EC2 will take this instance back, or None if it has given no notice."""
    address = metadata_address()
    try:
        token = _request("PUT", f"{address}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        url = f"{address}/latest/meta-data/spot/instance-action"
        try:
            notice = _request("GET", url, {"X-aws-ec2-metadata-token": token})
        except urllib.error.HTTPError as error:
            if error.code == 404:
                return None
            raise
        return str(json.loads(notice)["time"])
    except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError) as error:
        raise MetadataError(f"the metadata service at {address} gave no usable answer ({error})") from None


def has_notice() -> bool:
    for _ in range(3):  # a launcher that missed the notice would take the stop for the user's
        with suppress(MetadataError):
            return bool(interruption_time())
    return False


@contextmanager
def watching_for_notice(stop: Callable[[str], None]) -> Iterator[None]:
    """While open, call `stop` with the reason as soon as there is a notice."""
    closed = threading.Event()

    def watch() -> None:
        warned = False
        while not closed.is_set():
            try:
                if when := interruption_time():
                    return stop(f"EC2 takes {platform.node()} back at {when}.")
            except MetadataError as error:
                if not warned:
                    log.warning("A spot interruption notice may go unseen, because %s.", error)
                warned = True
            closed.wait(POLL_SECONDS)

    threading.Thread(target=watch, name="spot", daemon=True).start()
    try:
        yield
    finally:
        closed.set()


def _request(method: str, url: str, headers: dict[str, str]) -> str:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would answer for itself
    with without_proxy.open(urllib.request.Request(url, None, headers, method=method), None, TIMEOUT_SECONDS) as reply:
        return reply.read().decode()
