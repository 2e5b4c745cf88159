"""torchrun, run in this process so that a failure comes out as the first real error and not as a stack of echoes."""

import logging
import os
import signal
import tempfile
from collections.abc import Iterable, Mapping, Sequence

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

from fastimagenet.errors import UserError
from fastimagenet.launchers.workers import AGENT_VARIABLE, WorkerFailure


def run_torchrun(arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    """Run to the end. `environment` gives defaults for the workers; the user's own settings win."""
    for name, value in environment.items():
        os.environ.setdefault(name, value)
    os.environ[AGENT_VARIABLE] = str(os.getpid())
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("torch.distributed") and isinstance(logger, logging.Logger):
            logger.setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="fastimagenet-") as scratch:
        try:
            torchrun.run(torchrun.parse_args([f"--log-dir={scratch}", *arguments]))
        except ChildFailedError as error:
            raise UserError(first_real_failure(error.failures.values())) from None
        except SignalException:
            raise KeyboardInterrupt from None


def first_real_failure(failures: Iterable[ProcessFailure]) -> str:
    reported, unreported = [], []
    for failure in failures:
        if report := WorkerFailure.from_torchrun(failure.error_file_data):
            reported.append(report)
        elif failure.exitcode != -signal.SIGTERM:  # which torchrun sends to the survivors
            unreported.append(failure)
    reported.sort(key=lambda report: (report.echo, report.time))
    if reported and not (reported[0].echo and unreported):
        return reported[0].message
    if not unreported:
        return "A process was terminated from outside. Run the same command again to resume."
    failure = unreported[0]
    how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else f"exited with status {failure.exitcode}"
    cause = ", which often means that the machine ran out of memory" if failure.exitcode == -signal.SIGKILL else ""
    return f"Process {failure.local_rank} {how}{cause}. Run the same command again to resume."
