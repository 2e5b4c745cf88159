"""How to carry a run out. Unlike the recipe, these may change between one start of a run and the next."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, TypedDict

from fastimagenet.distributed.ranks import DEFAULT_TIMEOUT, DeviceChoice
from fastimagenet.errors import UserError, did_you_mean

RendererName = Literal["auto", "cpu", "device", "dali", "resident"]


CompileChoice = Literal["off", "auto", "on"]
Kernels = Literal["folded", "fused", "torch"]  # that run a ResNet's passes, from the fewest bytes moved to the most
KernelChoice = Literal["auto", "folded", "fused", "torch"]


class OptionKeys(TypedDict, total=False):
    """The fields of `Options`, as keyword arguments of `train`."""

    device: DeviceChoice
    workers: int | None
    loader: RendererName
    compile: CompileChoice | None
    cuda_graphs: bool | None
    kernels: KernelChoice
    half_on_cpu: bool
    rescale: bool
    log_every: int | None
    checkpoint_minutes: float
    watch_spot: bool
    timeout: int
    continue_from: str | Path | None
    tensorboard: bool
    wandb: str | None
    mlflow: str | None
    profile: bool
    exit_when_stuck: bool
    started: float | None


@dataclass(frozen=True)
class Options:
    device: DeviceChoice = "auto"
    workers: int | None = None  # loader threads for each process
    loader: RendererName = "auto"
    compile: CompileChoice | None = None
    cuda_graphs: bool | None = None  # None uses them if they are faster
    kernels: KernelChoice = "auto"
    half_on_cpu: bool = False
    rescale: bool = False
    log_every: int | None = None  # steps
    checkpoint_minutes: float = 10.0
    watch_spot: bool = False  # save and stop at EC2's spot interruption notice
    timeout: int = DEFAULT_TIMEOUT  # seconds
    continue_from: str | Path | None = None
    tensorboard: bool = False
    wandb: str | None = None  # the project
    mlflow: str | None = None  # the experiment
    profile: bool = False
    exit_when_stuck: bool = False  # end the process when it makes no progress, so that a launcher can restart it
    started: float | None = None  # the time.monotonic() from which to count the run's hours

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        """Make options from a program's keyword arguments, or say which of them is wrong."""
        from pydantic import TypeAdapter, ValidationError

        known = [field.name for field in fields(cls)]
        for name, value in given.items():
            if name not in known:
                advice = did_you_mean(name, known) or f" A recipe's key goes in overrides={{{name!r}: {value!r}}}."
                raise UserError(f"train has no option {name!r}.{advice}")
        try:
            options = TypeAdapter(cls).validate_python(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(f"{first['loc'][0]} cannot be {first['input']!r}. {first['msg']}.") from None
        for name, least in {"workers": 1, "log_every": 1, "timeout": 1, "checkpoint_minutes": 0}.items():
            if (value := getattr(options, name)) is not None and value < least:
                raise UserError(f"{name} cannot be {value}. Make it {least} or more.")
        return options

    def settled(self, can_capture: bool) -> Self:
        """Return these options with the device's defaults. A run looks for its fastest path unless it is given one."""
        if self.cuda_graphs and not can_capture:
            raise UserError("--cuda-graphs needs a GPU. Leave it out.")
        if self.compile == "on" and self.kernels not in ("auto", "torch"):
            raise UserError(f"--compile on and --kernels {self.kernels} exclude each other. Give one of them.")
        chooses = can_capture and self.cuda_graphs is None
        compile_choice = self.compile or ("auto" if chooses else "off")
        return replace(self, compile=compile_choice, cuda_graphs=None if chooses else bool(self.cuda_graphs))
