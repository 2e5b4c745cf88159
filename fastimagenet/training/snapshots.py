"""Copying a run's live tensors to the CPU with as little as possible left to the training thread."""

from collections.abc import Callable
from typing import NamedTuple

import torch


def as_saved(tensor: torch.Tensor) -> torch.Tensor:
    """Return the form that files hold: contiguous, and fp32 if it is a float. It may be `tensor` itself."""
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous()


class Layout(NamedTuple):
    """Where a tensor lies in a list of blocks of bytes."""

    block: int
    block_bytes: int
    dtype: torch.dtype
    offset: int | torch.SymInt
    shape: torch.Size
    strides: tuple[int, ...]

    def view(self, blocks: list[torch.Tensor]) -> torch.Tensor:
        whole = torch.empty(0, dtype=self.dtype).set_(blocks[self.block].untyped_storage())
        return whole.as_strided(self.shape, self.strides, self.offset)


class SnapshotBuffers:
    """Holds one snapshot at a time, in memory that is kept, since pinning or first touching it is the slow part.

    Most live tensors are views of a few flat blocks. The training thread only copies whole blocks, as bytes.
    """

    def __init__(self) -> None:
        self._allocate([], {}, pinned=False)

    def begin(self, live: dict[str, torch.Tensor]) -> Callable[[], dict[str, torch.Tensor]]:
        """Queue the copies behind the device's work, overwriting the last snapshot.

        The function returned waits for them, in any thread, and gives the tensors `as_saved`.
        """
        blocks, layouts = _blocks_of(live)
        gpu = next((block.device for block in blocks if block.is_cuda), None)
        if layouts != self._layouts:
            self._allocate(blocks, layouts, pinned=gpu is not None)
        torch._foreach_copy_(self._blocks, blocks, non_blocking=True)
        # A blocking event lets its waiter sleep, where another would spin on a core.
        copied = torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(blocking=True)) if gpu else None

        def finish() -> dict[str, torch.Tensor]:
            if copied:
                with torch.cuda.device(gpu):  # a new thread starts on GPU 0
                    copied.synchronize()
            if self._to_convert:  # in one call, since each takes the GIL from the training thread
                torch._foreach_copy_([self._saved[name] for name in self._to_convert], [*self._to_convert.values()])
            return self._saved

        return finish

    def _allocate(self, blocks: list[torch.Tensor], layouts: dict[str, Layout], pinned: bool) -> None:
        self._blocks = [torch.empty(block.shape, dtype=torch.uint8, pin_memory=pinned) for block in blocks]
        views = {name: layout.view(self._blocks) for name, layout in layouts.items()}
        self._saved = {name: as_saved(view) for name, view in views.items()}
        self._to_convert = {name: view for name, view in views.items() if view is not self._saved[name]}
        self._layouts = layouts


def _blocks_of(live: dict[str, torch.Tensor]) -> tuple[list[torch.Tensor], dict[str, Layout]]:
    numbers: dict[torch.UntypedStorage, int] = {}
    layouts = {}
    for name, each in live.items():
        storage = each.untyped_storage()
        number = numbers.setdefault(storage, len(numbers))
        layouts[name] = Layout(number, storage.nbytes(), each.dtype, each.storage_offset(), each.shape, each.stride())
    return [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage) for storage in numbers], layouts
