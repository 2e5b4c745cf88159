"""The keys of a recipe and the values they allow. A field's description is what an error says it must be."""

import itertools
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

Pixels = Annotated[int, Field(ge=8, le=8192)]
StoredSize = Pixels | Literal["full"]
Rate = Annotated[float, Field(ge=0)]

_PIXELS = "a whole number of pixels from 8 to 8192"
_STORED_SIZE = f'{_PIXELS}, or "full"'


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Phase(_Table):
    """A run of epochs at one image size and batch, with every key filled in."""

    epochs: int = Field(ge=1, le=10_000, description="a whole number from 1 to 10000")
    size: Pixels = Field(description=_PIXELS)
    source: StoredSize = Field(description=_STORED_SIZE)
    batch: int = Field(ge=1, le=65_536, description="a whole number from 1 to 65536")
    lr: tuple[Rate, Rate] = Field(description="a number that is 0 or more, or two of them as [first, last]")
    min_scale: float = Field(0.08, gt=0, le=1, description="a share of the image's area, above 0 and at most 1")
    rect_val: bool = Field(False, description="true or false")
    val_size: Pixels = Field(description=_PIXELS)
    val_source: StoredSize = Field(description=_STORED_SIZE)

    @field_validator("lr", mode="before")
    @classmethod
    def _as_ramp(cls, rate: Any) -> Any:
        return tuple(rate) if isinstance(rate, list | tuple) else (rate, rate)


class Recipe(_Table):
    arch: str = Field("resnet50", min_length=1, description='a model\'s name in quotes, such as "resnet50"')
    ranks: int = Field(8, ge=1, le=65_536, description="a whole number from 1 to 65536")
    precision: Literal["fp16", "bf16", "fp32"] = Field("fp16", description='"fp16", "bf16" or "fp32"')
    loss_scale: Annotated[float, Field(gt=0)] | Literal["dynamic"] = Field(
        1024.0, description='a number above 0, or "dynamic"'
    )
    init_bn0: bool = Field(True, description="true or false")
    no_bn_wd: bool = Field(True, description="true or false")
    optimizer: Literal["sgd", "apex-sgd"] = Field("sgd", description='"sgd" or "apex-sgd"')
    momentum: float = Field(0.9, ge=0, lt=1, description="a number that is 0 or more and below 1")
    weight_decay: float = Field(1e-4, ge=0, lt=1, description="a number that is 0 or more and below 1")
    phases: tuple[Phase, ...]

    @property
    def epochs(self) -> int:
        return sum(phase.epochs for phase in self.phases)

    def stored_sizes(self) -> dict[str, set[StoredSize]]:
        """The sizes that this recipe reads from each split."""
        return {
            "train": {phase.source for phase in self.phases},
            "val": {phase.val_source for phase in self.phases},
        }

    def rescaled(self, ranks: int) -> Self:
        """The same batch per rank on another number of ranks, with the rates scaled to the new global batch."""
        factor = ranks / self.ranks
        phases = (phase.model_copy(update={"lr": tuple(rate * factor for rate in phase.lr)}) for phase in self.phases)
        return self.model_copy(update={"ranks": ranks, "phases": tuple(phases)})

    def warnings(self) -> list[str]:
        repeats = [
            f"Phase {number} repeats the ramp {list(phase.lr)} of the phase before it. Give it an lr of its own."
            for number, (before, phase) in enumerate(itertools.pairwise(self.phases), 2)
            if phase.lr == before.lr and phase.lr[0] != phase.lr[1]
        ]
        return repeats + [
            f"Phase {number} enlarges every crop: its size {phase.size} is above its source {phase.source}."
            for number, phase in enumerate(self.phases, 1)
            if phase.source != "full" and phase.size > phase.source
        ]

    def differences(self, other: "Recipe") -> list[str]:
        """What changes from this recipe to `other`, in words."""
        if len(self.phases) != len(other.phases):
            return [f"{len(self.phases)} phases, now {len(other.phases)}"]
        tables: list[tuple[str, _Table, _Table]] = [("", self, other)]
        tables += [(f"phase {n} ", *pair) for n, pair in enumerate(zip(self.phases, other.phases, strict=True), 1)]
        return [
            f"{place}{key} was {value}, now {getattr(new, key)}"
            for place, old, new in tables
            for key, value in old
            if key != "phases" and value != getattr(new, key)
        ]
