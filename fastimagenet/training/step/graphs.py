"""Recording work as CUDA graphs, and finding out beforehand whether it can be recorded."""

import inspect
import pickle
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import ModuleType

import numpy as np
import torch
from torch import nn

from fastimagenet import user_code
from fastimagenet.errors import some_of

# Each pass that the host queues ahead of the GPU keeps a batch in memory.
MAX_QUEUED_PASSES = 3
# How many attributes, closures and containers deep the search for Python's values goes, and how many items it reads.
DEPTH = 4
ITEMS = 256


class GraphPool:
    """Records CUDA graphs that share one pool of memory. They must run one at a time, and leave no output behind."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.cuda.graph_pool_handle()
        self._queued: deque[torch.cuda.Event] = deque()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._kept: list[object] = []
        self._marked = torch.cuda.Event(enable_timing=True, external=True)

    @staticmethod
    def works_on(device: torch.device) -> bool:
        return device.type == "cuda"

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        """Return a function that replays `work`. Recording runs its Python, but none of its kernels."""
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream(self._device)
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


def why_not_recordable(work: Callable[[], object], before: "PythonValues", device: torch.device) -> str | None:
    """Run `work`, a training pass, and say what it did that a graph could not repeat.

    Trying to record it is no way to find out: a failed recording can leave CUDA unusable, and a graph that lacks the
    host's part of the work records without complaint.
    """
    generators = _host_generators(device)
    try:
        with _waits_forbidden(device):
            work()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        return "the network or objective makes the host wait for the GPU, as .item() or a copy from the CPU does"
    if _host_generators(device) != generators:
        return "the network or objective draws random numbers on the CPU, and a graph would repeat one draw for ever"
    if changed := before.changed():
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


class PythonValues:
    """A snapshot of what a graph freezes: the numbers, generators and tensors' identities that code can reach."""

    def __init__(self, network: nn.Module, objective: object) -> None:
        self._roots = {"network": network, "objective": objective}
        self._before = self._read()

    def changed(self) -> list[str]:
        """Name the values that have changed since the snapshot."""
        return [name for name, value in self._read().items() if _differs(value, self._before.get(name))]

    def _read(self) -> dict[str, object]:
        return {name: value for key, root in self._roots.items() for name, value in _walk(key, root, DEPTH, set())}


def _walk(name: str, value: object, depth: int, seen: set[int]) -> Iterator[tuple[str, object]]:
    if isinstance(value, int | float | str):
        yield name, value
    elif isinstance(value, torch.Tensor):
        if not value.requires_grad:  # an activation that is kept for a later layer is no state
            yield name, value
    elif isinstance(value, np.ndarray | np.generic):
        yield name, value.flat[:ITEMS].tobytes()
    elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        yield name, pickle.dumps(value)
    elif isinstance(value, torch.Generator):
        yield name, value.get_state().numpy().tobytes()
    elif depth and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, list | set):
            yield f"the length of {name}", len(value)
        for key, member in _members(value):
            # A network may nest its layers to any depth.
            yield from _walk(f"{name}.{key}", member, depth - (not isinstance(member, nn.Module)), seen)


def _members(value: object) -> list[tuple[object, object]]:
    if isinstance(value, nn.Module):
        own = {key: each for key, each in vars(value).items() if key not in _TORCHS_OWN}
        return [*own.items(), *value.named_buffers(recurse=False), *value.named_children(), *_members(value.forward)]
    if isinstance(value, dict | list | tuple):
        return list(islice(value.items() if isinstance(value, dict) else enumerate(value), ITEMS))
    if isinstance(value, partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if inspect.ismethod(value):
        return [("self", value.__self__), *_members(value.__func__)]
    if inspect.isfunction(value):
        if user_code.is_library_code(value):
            return []
        cells = inspect.getclosurevars(value).nonlocals
        return [*cells.items(), *((key, value.__globals__.get(key)) for key in value.__code__.co_names)]
    if isinstance(value, ModuleType | type) and user_code.is_library_code(value):
        return []
    call = getattr(type(value), "__call__", None)  # noqa: B004 (the method itself is wanted)
    members = [(key, each) for key, each in getattr(value, "__dict__", {}).items() if not key.startswith("__")]
    return members + (_members(call) if inspect.isfunction(call) else [])


def _differs(new: object, old: object) -> bool:
    return new is not old and (torch.is_tensor(new) or torch.is_tensor(old) or new != old)


_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}
