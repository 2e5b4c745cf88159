"""How to carry a run out. Unlike the recipe, these may change between one start of a run and the next.

A field of `Options` is a keyword of `fastimagenet.train`, an option of `train`, `launch` and `sweep`, and part of the
job that a launcher sends. `evaluate` and `predict` declare theirs in the same way, in `inference/options.py`.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from fastimagenet.distributed.ranks import DEFAULT_TIMEOUT, DeviceChoice
from fastimagenet.errors import UserError, did_you_mean

Function = TypeVar("Function", bound=Callable[..., Any])
RendererName = Literal["auto", "cpu", "device", "dali", "resident"]
CompileChoice = Literal["off", "auto", "on"]
Kernels = Literal["folded", "fused", "torch"]  # that run a ResNet's passes, from the fewest bytes moved to the most
KernelChoice = Literal["auto", Kernels]

Device = Annotated[DeviceChoice, Field(description="auto takes a GPU if there is one.")]
Workers = Annotated[int | None, Field(ge=1, description="Loader threads a process.  [default: its share of the cores]")]


class BaseOptions(BaseModel):
    """Each field is a keyword in Python and an option of a command, with its help and, as `title`, its value's name."""

    # `--help` reads the fields, and need not wait for a validator to be built.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="constants")

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        """Make options from a program's keyword arguments, or say which of them is wrong."""
        try:
            return cls(**given)
        except ValidationError as error:
            problem = error.errors()[0]
        name = str(problem["loc"][0])
        value = problem["input"]
        if name not in cls.model_fields:
            advice = did_you_mean(name, cls.model_fields) or cls._advice_on_unknown(name, value)
            raise UserError(f"There is no option {name!r}.{advice}")
        least = problem.get("ctx", {}).get("ge")
        remedy = problem["msg"] if least is None else f"Make it {least:g} or more"
        raise UserError(f"{name} cannot be {value!r}. {remedy}.")

    @classmethod
    def parameter(cls, name: str) -> inspect.Parameter:
        """Return a field as it stands in a function's signature."""
        field = cls.model_fields[name]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation
        )

    @classmethod
    def listed_in(cls, function: Function) -> Function:
        """List the options in the signature of `function`, in place of its `**options`, for help() and the manual."""
        declared = inspect.signature(function)
        *own, _ = declared.parameters.values()
        options = [cls.parameter(name) for name, field in cls.model_fields.items() if not field.exclude]
        vars(function)["__signature__"] = declared.replace(parameters=[*own, *options])
        return function

    @staticmethod
    def _advice_on_unknown(name: str, value: object) -> str:
        return " Leave it out."


class Options(BaseOptions):
    rescale: bool = Field(
        default=False, description="Keep the batch a process and scale the rate, not the global batch."
    )
    continue_from: str | None = Field(
        default=None, title="RUN", description="Begin at another run's newest checkpoint, or at this checkpoint file."
    )
    cool_down: int | None = Field(
        default=None,
        ge=1,
        title="EPOCHS",
        description="With --continue-from, lower the rate to 0 over this many epochs, and end there.",
    )
    device: Device = "auto"
    workers: Workers = None
    loader: RendererName = Field(default="auto", description="Where the pixels are made. auto chooses by phase.")
    compile: CompileChoice | None = Field(
        default=None,
        description="torch.compile: auto compiles the shapes that repay it.  [default: auto on a GPU; off on a CPU, "
        "or with --cuda-graphs or --no-cuda-graphs]",
    )
    cuda_graphs: bool | None = Field(
        default=None,
        description="Use CUDA graphs even if they are no faster, or never. They have to agree with the plain step.  "
        "[default: use them if they are faster]",
    )
    kernels: KernelChoice = Field(
        default="auto", description="What runs a ResNet's layers. auto takes the fastest on a GPU, and torch on a CPU."
    )
    half_on_cpu: bool = Field(
        default=False, description="Use the recipe's fp16 or bf16 on a CPU, even where that is slower."
    )
    log_every: int | None = Field(
        default=None, ge=1, title="STEPS", description="Steps between metrics.  [default: 50; 10 on a CPU]"
    )
    checkpoint_minutes: float = Field(default=10.0, ge=0, description="Save this often, as well as after each epoch.")
    keep_epochs: Sequence[int] | str | None = Field(
        default=None, title="A,B", description="Keep the checkpoints after this many epochs in RUN/kept, as in 30,60."
    )
    keep_every: int | None = Field(
        default=None, ge=1, title="EPOCHS", description="Keep a checkpoint in RUN/kept after every so many epochs."
    )
    watch_spot: bool = Field(
        default=False, description="On an EC2 spot instance, save and stop at its interruption notice."
    )
    timeout: int = Field(
        default=DEFAULT_TIMEOUT, ge=1, title="SECONDS", description="How long to wait for a silent rank or machine."
    )
    tensorboard: bool = Field(default=False, description="Write event files to RUN/tensorboard.")
    wandb: str | None = Field(default=None, title="PROJECT", description="Log to this Weights & Biases project.")
    mlflow: str | None = Field(default=None, title="EXPERIMENT", description="Log to this MLflow experiment.")
    profile: bool = Field(default=False, description="Trace a few steps into RUN/trace.json.gz.")

    # These are about one process, so no command line has them and no launcher sends them.
    exit_when_stuck: bool = Field(default=False, exclude=True)  # so that a launcher can start it again
    started: float | None = Field(default=None, exclude=True)  # the time.monotonic() from which the hours count

    @field_validator("*", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("keep_epochs", mode="before")
    @classmethod
    def _epochs_as_typed(cls, epochs: Any) -> str | None:
        """A launcher passes them on as one word."""
        if epochs is None:
            return None
        is_list = isinstance(epochs, Iterable) and not isinstance(epochs, str)
        text = ",".join(map(str, epochs)) if is_list else str(epochs)
        if not re.fullmatch(r"\s*([1-9][0-9]{0,8}\s*(,\s*|$))*", text):
            raise PydanticCustomError("epochs", "Give whole numbers of epochs from 1, such as 30,60")
        return text

    @property
    def listed_epochs(self) -> list[int]:
        """Those of `keep_epochs`."""
        return [int(each) for each in re.findall("[0-9]+", str(self.keep_epochs or ""))]

    @staticmethod
    def _advice_on_unknown(name: str, value: object) -> str:
        return f" A recipe's key goes in overrides={{{name!r}: {value!r}}}."

    def settled(self, can_capture: bool) -> Self:
        """Return these options with the device's defaults. A run looks for its fastest path unless it is given one."""
        if self.cuda_graphs and not can_capture:
            raise UserError("--cuda-graphs needs a GPU. Leave it out.")
        if self.compile == "on" and self.kernels not in ("auto", "torch"):
            raise UserError(f"--compile on and --kernels {self.kernels} exclude each other. Give one of them.")
        if can_capture and self.cuda_graphs is None:
            return self.model_copy(update={"compile": self.compile or "auto"})
        return self.model_copy(update={"compile": self.compile or "off", "cuda_graphs": bool(self.cuda_graphs)})


TRAIN_OPTIONS = [name for name, field in Options.model_fields.items() if not field.exclude]
# Those that change what the doctor measures.
DOCTOR_OPTIONS = [
    "rescale",
    "device",
    "workers",
    "loader",
    "compile",
    "cuda_graphs",
    "kernels",
    "half_on_cpu",
    "timeout",
]


def flag_of(name: str, prefix: str = "--") -> str:
    return prefix + name.replace("_", "-")
