"""The entries of --phases, checked one by one. A field's description is what an error says it must be."""

import difflib
import reprlib
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fastimagenet.legacy.recipes.literals import EXAMPLE, read_literals
from fastimagenet.legacy.recipes.timeline import MAX_EPOCHS
from fastimagenet.schedule.load import RecipeError

MAX_ENTRIES = 500

_FOLDER = r"^(-sz/[0-9]{1,4})?/?$"
_FOLDER_IN_WORDS = "'' for the original images, or a resized set such as '-sz/160'"


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    ep: tuple[Annotated[int, Field(ge=0, le=MAX_EPOCHS)], ...] = Field(
        min_length=1, max_length=2, description=f"an epoch from 0 to {MAX_EPOCHS}, or two as (first, end)"
    )
    lr: tuple[Annotated[float, Field(ge=0)], ...] = Field(
        (), min_length=1, max_length=2, description="a number that is 0 or more, or two as (first, last)"
    )
    epoch_step: bool | int = Field(False, description="True")
    bs: int = Field(0, ge=1, le=65_536, description="a whole number from 1 to 65536")
    sz: int = Field(0, ge=8, le=8192, description="a whole number of pixels from 8 to 8192")
    trndir: str = Field("", pattern=_FOLDER, description=_FOLDER_IN_WORDS)
    valdir: str = Field("", pattern=_FOLDER, description=_FOLDER_IN_WORDS)
    min_scale: float = Field(0.08, gt=0, le=1, description="a share of the image's area, above 0 and at most 1")
    rect_val: bool = Field(False, description="True or False")
    use_ar: bool = Field(False, description="True or False")  # rect_val's earlier name
    keep_dl: bool = Field(False, description="True or False")

    @field_validator("ep", "lr", mode="before")
    @classmethod
    def _as_tuple(cls, value: Any) -> Any:
        return tuple(value) if isinstance(value, list | tuple) else (value,)


def read_entries(text: str) -> dict[str, Entry]:
    """The entries in order, each under the name that messages give it."""
    listed = read_literals(text)
    if not (isinstance(listed, list | tuple) and listed and all(isinstance(each, dict) for each in listed)):
        raise RecipeError(f"--phases is not a list of dictionaries. Write it like {EXAMPLE}.")
    if len(listed) > MAX_ENTRIES:
        raise RecipeError(f"--phases has {len(listed):,} entries, over {MAX_ENTRIES}. Write a TOML recipe instead.")
    named = {f"--phases, entry {number}": keys for number, keys in enumerate(listed, 1)}
    return {place: _entry(keys, place) for place, keys in named.items()}


def _entry(keys: dict[Any, Any], place: str) -> Entry:
    for key in keys:
        if key not in Entry.model_fields:
            near = difflib.get_close_matches(key, Entry.model_fields, n=1) if isinstance(key, str) else []
            advice = f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(Entry.model_fields)}."
            raise RecipeError(f"{place}: unknown key {_shown(key)}. {advice}")
    try:
        return Entry.model_validate(keys)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    expected = Entry.model_fields[key].description
    if key not in keys:
        raise RecipeError(f"{place}: {key!r} is missing. Add it as {expected}.")
    raise RecipeError(f"{place}: {key!r} cannot be {_shown(keys[key])}. Make it {expected}.")


def _shown(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python prints no integer of over 4,300 digits
        return "so large a number"
