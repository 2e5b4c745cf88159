"""Carrying out a sweep's runs on this machine."""

import logging
import shlex
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fastimagenet.errors import StoppedError, UserError, printable
from fastimagenet.files import sole_writer
from fastimagenet.launchers.sweep.folders import SweepRun
from fastimagenet.launchers.sweep.plan import Plan, describe_outcome
from fastimagenet.launchers.sweep.pool import Launch, run_in_slots
from fastimagenet.launchers.sweep.slots import Slot
from fastimagenet.runs import CONSOLE_LOG

log = logging.getLogger(__name__)


class LocalSweep:
    log_name = CONSOLE_LOG

    def __init__(self, plan: Plan, slots: Sequence[Slot], workers: int | None, options: Sequence[str]) -> None:
        """`options` are further words for `fastimagenet train`."""
        self._plan, self._slots, self._workers, self._options = plan, slots, workers, options

    def dry_run(self) -> None:
        runs = self._plan.remaining()
        print(f"# {len(runs)} of {len(self._plan.runs)} runs to do, up to {len(self._slots)} at once.")
        for run in runs:
            print(printable(shlex.join(["fastimagenet", *self._words(run, self._slots[0], run.setting.words)])))

    def run(self) -> None:
        with sole_writer(self._plan.out), tempfile.TemporaryDirectory(prefix="fastimagenet-") as scratch:
            runs, ended = self._plan.remaining(), []
            changes: list[str] = []
            log.info("%d of %d runs to do, up to %d at once.", len(runs), len(self._plan.runs), len(self._slots))

            def launch(number: int, slot_number: int) -> Launch | None:
                run, slot = runs[number], self._slots[slot_number]
                if change := self._plan.inputs.changed_for(run.setting):
                    changes.append(change)
                    return None
                recipe, environment = self._plan.inputs.copy_for(run.setting, Path(scratch, str(number)))
                run.folder.mkdir(exist_ok=True)
                log.info("%s %s.", "Starting" if run.state == "new" else "Resuming", run.folder.name)
                words = self._words(run, slot, [f"--schedule={recipe}"])
                return Launch(words, slot.environment() | environment, run.folder / CONSOLE_LOG)

            def tell(number: int, status: int) -> None:
                ended.append(run := runs[number])
                outcome = describe_outcome(run, run.folder / CONSOLE_LOG, _failure(status))
                log.info("[%d/%d] %s %s", len(ended), len(runs), run.folder.name, outcome)

            run_in_slots(range(len(runs)), len(self._slots), launch, tell)
        if changes:
            raise UserError(
                f"{changes[0]} So the sweep left out {len(changes)} of the runs. Restore it, or choose another --out."
            )

    def _words(self, run: SweepRun, slot: Slot, schedule: Sequence[str]) -> list[str]:
        own = [f"--seed={run.seed}", f"--out={run.folder}", f"--workers={self._workers or slot.cores}"]
        return [*slot.command(), self._plan.data, *schedule, *own, *self._options]


def _failure(status: int) -> str | None:
    if status in (StoppedError.status, -signal.SIGTERM):
        return None
    return f"was killed by signal {-status}" if status < 0 else "failed"
