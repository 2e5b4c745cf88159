"""Recording work as CUDA graphs, and finding out beforehand whether it can be recorded."""

import pickle
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fastimagenet.errors import some_of
from fastimagenet.training.step.host_state import HostState

# Each pass that the host queues ahead of the GPU keeps a batch in memory.
MAX_QUEUED_PASSES = 3


class GraphPool:
    """Records CUDA graphs that share one pool of memory. They must run one at a time, and leave no output behind."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._memory = device, torch.cuda.graph_pool_handle()
        self._queued: deque[torch.cuda.Event] = deque()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._kept: list[object] = []
        self._marked = torch.cuda.Event(enable_timing=True, external=True)

    @staticmethod
    def works_on(device: torch.device) -> bool:
        return device.type == "cuda"

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        """Return a function that replays `work`. Recording runs its Python, but none of its kernels."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._graphs.append(graph)
        recordable = None if stream == torch.cuda.default_stream(self._device) else stream
        # The loader's and NCCL's threads go on using CUDA meanwhile.
        with torch.cuda.graph(graph, self._memory, recordable, capture_error_mode="thread_local"):
            work()

        def replay() -> None:
            if len(self._queued) == MAX_QUEUED_PASSES and not (oldest := self._queued.popleft()).query():
                oldest.synchronize()
            graph.replay()
            self._queued.append(torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)))

        return replay

    def close(self) -> None:
        """Destroy the graphs now. An error's traceback may refer to them for as long as the process lives."""
        for graph in self._graphs:
            graph.reset()

    def keep_alive(self, tensors: object) -> None:
        """Hold on to tensors that a graph reads. Validation may make a layer replace one, which would free it."""
        self._kept.append(tensors)

    def mark(self) -> None:
        """Within recorded work, make each replay note the time at which it reaches this point."""
        self._marked.record()

    def seconds_to_mark(self, since: torch.cuda.Event) -> float:
        """The time from `since` to the latest replay's mark, which the device must have passed."""
        return since.elapsed_time(self._marked) / 1000


def has_failed_for_good(device: torch.device) -> bool:
    """Whether a kernel's fault has made CUDA unusable in this process. This does not wait for the GPU."""
    try:
        if device.type == "cuda":
            torch.cuda.current_stream(device).query()
    except RuntimeError:
        return True
    return False


def why_not_recordable(
    host_state: Callable[[], HostState], work: Callable[[], object], device: torch.device
) -> str | None:
    """Run `work`, a training pass, and say what it did that a graph could not repeat.

    Trying to record it is no way to find out: a failed recording can leave CUDA unusable, and a graph that lacks the
    host's part of the work records without complaint.
    """
    generators, before = _host_generators(device), host_state()
    try:
        with _waits_forbidden(device):
            work()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        return "the network or objective makes the host wait for the GPU, as .item() or a copy from the CPU does"
    if _host_generators(device) != generators:
        return "the network or objective draws random numbers on the CPU, and a graph would repeat one draw for ever"
    if changed := host_state().changes_since(before):
        return f"a training pass changes {some_of(changed, 3)} in Python, and a graph would not"
    return None


@contextmanager
def _waits_forbidden(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode does not see every wait
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _host_generators(device: torch.device) -> bytes:
    torchs = None if device.type == "cpu" else torch.get_rng_state().numpy()
    return pickle.dumps((torchs, random.getstate(), np.random.get_state()))
