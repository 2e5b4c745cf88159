"""`train --profile`: a trace of a few steps, by torch's profiler."""

import logging
import warnings
from contextlib import ExitStack

import torch

from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.callbacks import Callback, Run

# The first steps allocate memory and fill the prefetcher, and are unlike the rest.
SKIPPED_STEPS = 10
TRACED_STEPS = 5

log = logging.getLogger(__name__)


class Profiler(Callback):
    def __init__(self) -> None:
        self._profiler: torch.profiler.profile | None = None
        self._held = ExitStack()

    def on_start(self, run: Run) -> None:
        steps = run.total_steps - run.step
        if not (run.is_main and run.folder and steps):
            return

        def write(profiler: torch.profiler.profile) -> None:
            assert run.folder
            path = RunFolder(run.folder).trace_path
            profiler.export_chrome_trace(str(path))
            log.info("Wrote a trace to %s. Open it at ui.perfetto.dev, or in chrome://tracing.", path)

        traced = min(TRACED_STEPS, steps)
        skipped = min(SKIPPED_STEPS, steps - traced)
        with warnings.catch_warnings(action="ignore"):  # that a run of very few steps leaves none for warming up
            plan = torch.profiler.schedule(wait=max(skipped - 1, 0), warmup=min(skipped, 1), active=traced, repeat=1)
        self._profiler = self._held.enter_context(
            torch.profiler.profile(schedule=plan, on_trace_ready=write, record_shapes=True, acc_events=True)
        )

    def on_step(self, run: Run) -> None:
        if self._profiler:
            self._profiler.step()

    def on_end(self, run: Run) -> None:
        self._held.close()

    def on_error(self, run: Run, error: BaseException) -> None:
        self._held.close()
