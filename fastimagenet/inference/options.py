"""The options that all commands which run trained weights have in common, for Python and the command line alike."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, SkipValidation, field_validator, model_validator

from fastimagenet.errors import UserError
from fastimagenet.options import BaseOptions, Device, Workers

VAL_BATCH = 128


_OWN = "  [default: the weights' own]"
_AS_THE_RUN = "  [default: as the run validated]"
_Colours = SkipValidation[tuple[float, float, float] | None]  # `InferenceSetup` checks mean and std together


class InferenceOptions(BaseOptions):
    """The docstring of `evaluate` explains them."""

    size: int | None = Field(default=None, ge=8, le=8192, description="The crop." + _OWN)
    source: int | Literal["full"] | None = Field(
        default=None, description="The stored size to crop from.  [default: a run's own, or the largest]"
    )
    rect: bool | None = Field(default=None, description="Rectangular crops." + _AS_THE_RUN)
    flip_average: bool | None = Field(default=None, description="Add each mirror image's outputs." + _AS_THE_RUN)
    arch: str | Callable[..., Any] | None = Field(
        default=None, description="The network, for a file that does not name it."
    )
    crop_pct: float | None = Field(
        default=None, title="SHARE", description="The crop's share of the resized picture." + _OWN
    )
    interpolation: Literal["bilinear", "bicubic"] | None = Field(
        default=None, description="The resizing filter." + _OWN
    )
    resize_mode: Literal["crop", "squash", "pad"] | None = Field(
        default=None, description="How a picture is made square." + _OWN
    )
    mean: _Colours = Field(default=None, title="R G B", description="For pixels from 0 to 1, with --std." + _OWN)
    std: _Colours = Field(default=None, title="R G B", description="With --mean.")
    batch: int = Field(default=VAL_BATCH, ge=1, description="Images a batch.")
    precision: Literal["fp32", "fp16", "bf16"] = Field(default="fp32", description="The network's format.")
    device: Device = "auto"
    workers: Workers = None

    @field_validator("source", mode="before")
    @classmethod
    def _as_size(cls, source: object) -> object:
        if not source:
            return None
        from fastimagenet.data.store.format import parse_size  # it imports NumPy, which --help does without

        return parse_size(str(source))

    @model_validator(mode="after")
    def _require_one_shape(self) -> Self:
        if self.rect and self.makes_squares:
            raise UserError(f"--resize-mode {self.resize_mode} makes every picture a square. Leave out --rect.")
        return self

    @property
    def makes_squares(self) -> bool:
        return self.resize_mode in ("squash", "pad")


class ProbeOptions(InferenceOptions):
    precision: Literal["auto", "fp32", "fp16", "bf16"] = Field(  # type: ignore[assignment]
        default="auto", description="The network's format. auto runs the training images in half precision if it can."
    )
