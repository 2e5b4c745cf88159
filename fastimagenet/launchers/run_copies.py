"""Keeping the launcher's copy of a local RUN and the hosts' copies in step."""

import logging
import time
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.files import user_path
from fastimagenet.launchers.ssh import Host
from fastimagenet.runs.run_folder import RunFolder

Statuses = dict[Host, dict[str, Any] | UserError]
RETRY_SECONDS = 3

log = logging.getLogger(__name__)


class NotSavedError(UserError):
    """RUN is on `hosts`, or may be, and could not be brought here."""

    def __init__(self, message: str, hosts: list[Host]) -> None:
        super().__init__(message)
        self.hosts = hosts


class RunCopies:
    def __init__(self, local: str, on_hosts: str) -> None:
        self._local, self._on_hosts = RunFolder(user_path(local), shown_as=local), on_hosts

    def send_if_ahead(self, statuses: Statuses) -> None:
        """Give the first host the copy that is furthest on, so that a run can move to new machines.

        The ranks pass on only the checkpoint. This brings the rest, such as the best weights so far, to the host
        from which the run is copied back.
        """
        self._require_one_run(statuses)
        first = next(iter(statuses))
        on_first = _furthest({first: statuses[first]})[1]
        host, progress = _furthest(statuses)
        if host and progress > max(on_first, self._progress()):
            host.fetch_run(self._on_hosts, self._local.root)
        if self._progress() > on_first:
            first.send_run(self._local.root, self._on_hosts)
            log.info("Sent %s to %s.", self._local.name, first.name)

    def copy_back(self, statuses: Statuses, patience: float) -> None:
        """Copy RUN from the host that has come furthest, if that is further than here."""
        self._require_one_run(statuses)
        if statuses and not any(isinstance(each, dict) for each in statuses.values()):
            raise NotSavedError(f"No host answers, so {self._local.name} was not copied back.", list(statuses))
        host, progress = _furthest(statuses)
        deadline = time.monotonic() + patience
        # Another command may be copying it too, and then this one only has to wait.
        while host and progress > self._progress():
            try:
                host.fetch_run(self._on_hosts, self._local.root)
                log.info("Copied %s back from %s.", self._local.name, host.name)
                return
            except (UserError, OSError) as error:
                problem = f"{self._local.name} was not copied back from {host.name}: {str(error).rstrip('.')}."
                if time.monotonic() > deadline:
                    raise NotSavedError(f"{problem} Mend that, and run `launch stop` to try again.", [host]) from None
                log.warning("%s Trying again.", problem)
                time.sleep(RETRY_SECONDS)

    def _progress(self) -> list[int]:
        return self._local.progress() if self._local.info_path.exists() else []

    def _require_one_run(self, statuses: Statuses) -> None:
        info = self._local.read_info()
        for host, each in statuses.items():
            if info and isinstance(each, dict) and each["identity"] not in (None, info.identity()):
                raise UserError(
                    f"{self._local.name} holds one run here and another on {host.name}, with a different recipe, "
                    "seed or data set. Neither was touched. Move one of them, or choose another --out."
                )


def _furthest(statuses: Statuses) -> tuple[Host | None, list[int]]:
    found = [(host, each["progress"]) for host, each in statuses.items() if isinstance(each, dict) and each["progress"]]
    return max(found, key=lambda pair: pair[1], default=(None, []))
