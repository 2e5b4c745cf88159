"""A 2018 schedule as a timeline of images and rates, and reading one from --phases, as the later scripts took it.

There, entries with 'bs' set the images and those with 'lr' the rate.
"""

import ast
import difflib
import itertools
import re
import reprlib
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fastimagenet.recipe.keys import RecipeError, StoredSize

MAX_EPOCHS = 10_000
MAX_CHARACTERS = 32_768
EXAMPLE = """--phases "[{'ep':0,'sz':128,'bs':512,'trndir':'-sz/160'}, {'ep':(0,5),'lr':(1.0,2.0)}]\""""
CURLY_QUOTES = re.compile("[\u2018-\u201f]")
_BASE64 = re.compile(r"""(b?['"])?(gA[A-Za-z0-9+/]{2}|[A-Za-z0-9+/]{24})[A-Za-z0-9+/=\s]*['"]?""")
_NOT_LITERAL = (ast.BinOp, ast.Name, ast.Call, ast.Attribute, ast.Subscript)
MAX_ENTRIES = 500
_FOLDER = r"^(-sz/[0-9]{1,4})?/?$"
_FOLDER_IN_WORDS = "'' for the original images, or a resized set such as '-sz/160'"
_IMAGE_KEYS = {"sz", "trndir", "valdir", "min_scale", "rect_val", "use_ar", "keep_dl"}


@dataclass(frozen=True)
class ImageSettings:
    """The images that are read from epoch `start` on."""

    start: int
    size: int
    batch: int
    source: StoredSize = "full"
    val_source: StoredSize = "full"
    min_scale: float = 0.08
    rect_val: bool = False
    rate_factor: float = 1.0


@dataclass(frozen=True)
class Rate:
    """From epoch `start` on, a line that begins at `first` and gains `slope` an epoch."""

    start: int
    first: float
    slope: float = 0.0

    def at(self, epoch: int) -> float:
        return self.first + self.slope * (epoch - self.start)


Change = TypeVar("Change", ImageSettings, Rate)


@dataclass(frozen=True)
class Timeline:
    epochs: int
    stages: Sequence[ImageSettings]
    rates: Sequence[Rate]

    def phases(self) -> list[dict[str, Any]]:
        """The recipe's [[phase]] tables."""
        starts = {each.start for each in self.stages} | {each.start for each in self.rates}
        cuts = sorted(start for start in starts if start < self.epochs)
        # Where it can, val_source is left to follow source, so that changing one changes both.
        own_validation = any(stage.val_source != stage.source for stage in self.stages)
        tables = []
        for start, end in itertools.pairwise([*cuts, self.epochs]):
            stage = _in_force(self.stages, start)
            rate = _in_force(self.rates, start)
            table = {key: getattr(stage, key) for key in ("size", "source", "batch", "min_scale", "rect_val")}
            table |= {"val_source": stage.val_source} if own_validation else {}
            ends = [_tidy(rate.at(epoch) * stage.rate_factor, rate.first) for epoch in (start, end)]
            tables.append({"epochs": end - start, "lr": ends, **table})
        return tables


class PhaseEntry(BaseModel):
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


def listed_phases(text: str, notes: list[str]) -> Timeline:
    entries = _read_entries(text)
    for place, entry in entries.items():
        _check(entry, place)
    with_rate = {place: entry for place, entry in entries.items() if entry.lr}
    if not any(entry.ep[0] == 0 for entry in with_rate.values()):
        raise RecipeError("--phases gives epoch 0 no rate. Add an entry such as {'ep':(0,5),'lr':(1.0,2.0)}.")
    epochs = max(entry.ep[-1] for entry in with_rate.values())
    if not epochs:
        raise RecipeError("--phases does not say when the run ends. Give the last rate a range, such as 'ep':(0,35).")
    notes += [
        f"{place} has no effect: the run ends after {epochs} epochs, the greatest 'ep' of an entry with 'lr'."
        for place, entry in entries.items()
        if entry.ep[0] >= epochs
    ]
    with_batch = {place: entry for place, entry in entries.items() if entry.bs and entry.ep[0] < epochs}
    return Timeline(epochs, _stages(with_batch, notes), _rates(with_rate, epochs, notes))


def _read_entries(text: str) -> dict[str, PhaseEntry]:
    """The entries in order, each under the name that messages give it."""
    listed = _read_literals(text)
    if not (isinstance(listed, list | tuple) and listed and all(isinstance(each, dict) for each in listed)):
        raise RecipeError(f"--phases is not a list of dictionaries. Write it like {EXAMPLE}.")
    if len(listed) > MAX_ENTRIES:
        raise RecipeError(f"--phases has {len(listed):,} entries, over {MAX_ENTRIES}. Write a TOML recipe instead.")
    named = {f"--phases, entry {number}": keys for number, keys in enumerate(listed, 1)}
    return {place: _entry(keys, place) for place, keys in named.items()}


def _read_literals(text: str) -> object:
    text = text.replace("\N{NO-BREAK SPACE}", " ").strip()
    if _BASE64.fullmatch(text):
        raise RecipeError(
            "--phases looks like a base64 pickle, which is never loaded here, since a pickle can run any code. "
            f"Print the list in the launcher that made it, and give that text, such as {EXAMPLE}."
        )
    if len(text) > MAX_CHARACTERS:
        raise RecipeError(f"--phases is too long: over {MAX_CHARACTERS:,} characters. Write a TOML recipe instead.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        if CURLY_QUOTES.search(text):
            raise RecipeError("--phases has curly quotes, as word processors make. Retype them as ' and \".") from None
        cause = error.msg if isinstance(error, SyntaxError) else "it cannot be parsed"
        raise RecipeError(f"--phases is not a Python list: {cause}. Write it like {EXAMPLE}.") from None
    try:
        return ast.literal_eval(tree)
    except (ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        culprit = next((node for node in ast.walk(tree) if isinstance(node, _NOT_LITERAL)), tree.body)
        shown = textwrap.shorten((ast.get_source_segment(text, culprit) or "")[:60], 60)
        raise RecipeError(
            f"--phases is read as literals and never evaluated, so it cannot hold `{shown}`. Work out any "
            f"arithmetic, and write only numbers, quoted strings, True and False, like {EXAMPLE}."
        ) from None


def _entry(keys: dict[Any, Any], place: str) -> PhaseEntry:
    for key in keys:
        if key not in PhaseEntry.model_fields:
            near = difflib.get_close_matches(key, PhaseEntry.model_fields, n=1) if isinstance(key, str) else []
            advice = f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(PhaseEntry.model_fields)}."
            raise RecipeError(f"{place}: unknown key {_shown(key)}. {advice}")
    try:
        return PhaseEntry.model_validate(keys)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    expected = PhaseEntry.model_fields[key].description
    if key not in keys:
        raise RecipeError(f"{place}: {key!r} is missing. Add it as {expected}.")
    raise RecipeError(f"{place}: {key!r} cannot be {_shown(keys[key])}. Make it {expected}.")


def _shown(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python prints no integer of over 4,300 digits
        return "so large a number"


def _check(entry: PhaseEntry, place: str) -> None:
    if len(entry.ep) == 2 and entry.ep[0] >= entry.ep[1]:
        raise RecipeError(f"{place}: 'ep' {entry.ep} holds no epoch. Write (first, end), with the end above the first.")
    if len(entry.lr) == 2 and len(entry.ep) != 2:
        raise RecipeError(f"{place}: a ramp needs an end. Write its 'ep' as (first, end).")
    if not entry.bs and (unread := sorted(entry.model_fields_set & _IMAGE_KEYS)):
        raise RecipeError(f"{place}: {unread[0]!r} counts only in an entry with 'bs'. Add 'bs', or remove it.")
    if not entry.bs and not entry.lr:
        raise RecipeError(f"{place} has neither 'bs' nor 'lr'. Add one, or remove the entry.")
    if entry.bs and not entry.sz and not entry.keep_dl:
        raise RecipeError(f"{place} has 'bs' and no 'sz'. Add 'sz', or 'keep_dl':True to change only the batch.")


def _stages(entries: dict[str, PhaseEntry], notes: list[str]) -> list[ImageSettings]:
    if not any(entry.ep[0] == 0 and not entry.keep_dl for entry in entries.values()):
        raise RecipeError("--phases gives epoch 0 no images. Add an entry such as {'ep':0,'sz':128,'bs':512}.")
    stages: list[ImageSettings] = []
    for place, entry in sorted(entries.items(), key=lambda named: (named[1].ep[0], named[1].keep_dl)):
        start = entry.ep[0]
        given = entry.model_fields_set
        if stages and stages[-1].start == start:
            raise RecipeError(f"{place} is one of two entries with 'bs' for epoch {start}. Remove one of them.")
        if len(entry.ep) == 2:
            notes.append(f"{place}: its images start at epoch {start}. The 2018 script skipped 'bs' beside a range.")
        if entry.keep_dl:
            unread = given & _IMAGE_KEYS - {"keep_dl"} - ({"sz"} if entry.sz == stages[-1].size else set())
            if unread:
                notes.append(f"{place}: 'keep_dl' changes only the batch, so {min(unread)!r} has no effect.")
            stages.append(replace(stages[-1], start=start, batch=entry.bs))
        else:
            source = _stored(entry.trndir)
            val_source = _stored(entry.valdir if "valdir" in given else entry.trndir)
            rect_val = entry.rect_val or entry.use_ar
            stages.append(ImageSettings(start, entry.sz, entry.bs, source, val_source, entry.min_scale, rect_val))
    return stages


def _stored(folder: str) -> StoredSize:
    size = folder.removeprefix("-sz/").rstrip("/")
    return int(size) if size else "full"


def _rates(entries: dict[str, PhaseEntry], epochs: int, notes: list[str]) -> list[Rate]:
    """Return the learning rates. Each holds until a later entry begins, whatever its own range says."""
    rates: list[Rate] = []
    until = epochs
    for place, entry in reversed(entries.items()):
        if entry.ep[0] < until:
            rates[:0] = _rates_of(entry, until, place, notes)
            until = entry.ep[0]
        elif entry.ep[0] < epochs:
            notes.append(f"{place}: its 'lr' has no effect, since an entry after it begins at epoch {until}.")
    return rates


def _rates_of(entry: PhaseEntry, until: int, place: str, notes: list[str]) -> list[Rate]:
    if len(entry.lr) == 1:
        return [Rate(entry.ep[0], entry.lr[0])]
    (start, end) = entry.ep
    (first, last) = entry.lr
    ramp = Rate(start, first, (last - first) / (end - start))
    if until > end and first != last:
        remedy = f"Add {{'ep':{end},'lr':{last}}} after it to hold the rate."
        if ramp.at(until) < -1e-13 * first:
            raise RecipeError(f"{place}: no entry follows at epoch {end}, so the ramp would fall below 0. {remedy}")
        notes.append(f"{place}: as in 2018, the ramp runs on past epoch {end}, to {ramp.at(until):g}. {remedy}")
    if "epoch_step" in entry.model_fields_set:  # the scripts never looked at its value
        return [Rate(epoch, ramp.at(epoch)) for epoch in range(start, until)]
    return [ramp]


def _in_force(changes: Sequence[Change], epoch: int) -> Change:
    """Return the last entry that has begun by this epoch."""
    return next(change for change in reversed(changes) if change.start <= epoch)


def _tidy(rate: float, scale: float) -> float:
    """Round away floating-point noise: 0.33599999999999997 becomes 0.336, and -1e-17 becomes 0."""
    return 0.0 if abs(rate) < 1e-13 * scale else float(f"{rate:.13g}")
