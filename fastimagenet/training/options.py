"""How to carry a run out. Unlike the recipe, these may change between one start of a run and the next."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from fastimagenet.distributed.ranks import DEFAULT_TIMEOUT, DeviceChoice
from fastimagenet.errors import UserError
from fastimagenet.loading.renderers import RendererName

CompileChoice = Literal["off", "auto", "on"]


@dataclass(frozen=True)
class Options:
    device: DeviceChoice = "auto"
    workers: int | None = None  # loader threads a process
    loader: RendererName = "auto"
    compile: CompileChoice | None = None
    cuda_graphs: bool | None = None  # None is wherever they prove themselves
    half_on_cpu: bool = False
    rescale: bool = False
    log_every: int | None = None  # steps
    checkpoint_minutes: float = 10.0
    timeout: int = DEFAULT_TIMEOUT  # seconds
    continue_from: str | None = None
    tensorboard: bool = False
    profile: bool = False

    def settled(self, can_capture: bool) -> Self:
        """These options with the device's defaults. A run looks for its fastest path unless it is given one."""
        if self.cuda_graphs and not can_capture:
            raise UserError("--cuda-graphs needs a GPU. Leave it out.")
        chooses = can_capture and self.cuda_graphs is None
        compile_choice = self.compile or ("auto" if chooses else "off")
        return replace(self, compile=compile_choice, cuda_graphs=None if chooses else bool(self.cuda_graphs))
