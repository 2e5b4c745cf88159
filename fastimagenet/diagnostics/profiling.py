"""`train --profile`: a trace of a few steps, by torch's profiler."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

# The first steps allocate memory and fill the prefetcher, and are unlike the rest.
SKIPPED_STEPS, TRACED_STEPS = 10, 5

log = logging.getLogger(__name__)


@contextmanager
def profiling(path: Path | None, steps: int) -> Iterator[Callable[[], None]]:
    """Gives what to call after each of the `steps` that are to come. Without a `path`, that does nothing."""
    if path is None or not steps:
        yield lambda: None
        return

    def write(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(path))
        log.info("Wrote a trace to %s. Open it at ui.perfetto.dev, or in chrome://tracing.", path)

    traced = min(TRACED_STEPS, steps)
    skipped = min(SKIPPED_STEPS, steps - traced)
    with warnings.catch_warnings(action="ignore"):  # that a run of very few steps leaves none for warming up
        plan = torch.profiler.schedule(wait=max(skipped - 1, 0), warmup=min(skipped, 1), active=traced, repeat=1)
    with torch.profiler.profile(schedule=plan, on_trace_ready=write, record_shapes=True, acc_events=True) as profiler:
        yield profiler.step
