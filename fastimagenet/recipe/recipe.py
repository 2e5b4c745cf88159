"""The keys of a recipe and the values they allow. A field's description is what an error says it must be."""

import itertools
import json
import operator
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, SupportsIndex

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fastimagenet.errors import UserError, did_you_mean
from fastimagenet.recipe.checks import BUILT_IN_OPTIMIZERS, contradictions, doubts, scale_fault
from fastimagenet.user_code import is_reference
from fastimagenet.utils.files import user_path

Pixels = Annotated[int, Field(ge=8, le=8192)]
StoredSize = Pixels | Literal["full"]
Rate = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
RateShape = Literal["constant", "linear", "cosine", "polynomial", "step", "triangular"]
Flip = Literal["random", "alternating", "none"]
CropShare = Annotated[float, Field(ge=0.1, le=2)]
Interpolation = Literal["bilinear", "bicubic", "random"]
ResizeMode = Literal["crop", "squash", "pad"]
Blurpool = bool | Literal["convs"]

MAX_EPOCHS = 10_000
REFERENCE_SIZE = 224

_PIXELS = "a whole number of pixels from 8 to 8192"
_STORED_SIZE = f'{_PIXELS}, or "full"'
_SWITCH = "true or false"
_FRACTION = "a number that is 0 or more and below 1"
_CODE = r"^([\w.]+:[\w.<>]+)?$"
_CODE_IN_WORDS = 'your own code as "module:function", or "" for none'
_OPTIMIZER = rf"^({'|'.join(BUILT_IN_OPTIMIZERS)}|[\w.]+:[\w.<>]+)$"
_OR_OFF = "a number above 0, or 0 for none"


class RecipeError(UserError, ValueError):
    """A recipe that cannot be used. Its text gives the place, the cause and the remedy."""


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Phase(_Table):
    """Consecutive epochs with one batch size. With a `start_size`, the image size ramps from that to `size`."""

    epochs: int = Field(ge=1, le=MAX_EPOCHS, description=f"a whole number from 1 to {MAX_EPOCHS}")
    size: Pixels = Field(description=f"{_PIXELS}, or two of them as [first, last]")
    start_size: Pixels | None = None
    size_step: int = Field(16, ge=1, le=8192, description="a whole number of pixels from 1 to 8192")
    source: StoredSize = Field(description=_STORED_SIZE)
    batch: int = Field(ge=1, le=65_536, description="a whole number from 1 to 65536")
    lr: tuple[Rate, Rate] = Field(description="a number that is 0 or more, or two of them as [first, last]")
    min_scale: float = Field(0.08, gt=0, le=1, description="a share of the image's area, above 0 and at most 1")
    rect_val: bool = Field(False, description=_SWITCH)
    val_size: Pixels = Field(description=_PIXELS)
    val_source: StoredSize = Field(description=_STORED_SIZE)

    @field_validator("lr", mode="before")
    @classmethod
    def _as_ramp(cls, rate: Any) -> Any:
        return tuple(rate) if isinstance(rate, list | tuple) else (rate, rate)

    def sizes(self) -> list[int]:
        """The size of each epoch. A ramp's ends are exact, and what lies between is a multiple of `size_step`."""
        first = self.start_size or self.size
        last = self.size
        between = (first + (last - first) * epoch / (self.epochs - 1) for epoch in range(1, self.epochs - 1))
        rounded = (round(size / self.size_step) * self.size_step for size in between)
        return [first, *(sorted((first, size, last))[1] for size in rounded), last][-self.epochs :]


class Recipe(_Table):
    """Every choice that changes the trained model. It takes the keys of a recipe file, and cannot be changed.

        Recipe(arch="resnet18", ranks=1, phases=[{"epochs": 1, "size": 64, "batch": 32, "lr": 0.1}])
        Recipe.load("fast-resnet50").replace(ema=0.999)

    A bad key or value raises `RecipeError`.
    """

    arch: str = Field("resnet50", min_length=1, description='a model\'s name in quotes, such as "resnet50"')
    arch_options: dict[str, Any] = Field(
        {}, description="a table of the model's own arguments, such as {drop_rate = 0.1}"
    )
    drop_path: Annotated[float, Field(ge=0, lt=1)] | None = Field(None, description=_FRACTION)
    ranks: int = Field(8, ge=1, le=65_536, description="a whole number from 1 to 65536")
    precision: Literal["fp16", "bf16", "fp32"] = Field("fp16", description='"fp16", "bf16" or "fp32"')
    loss_scale: Annotated[float, Field(gt=0)] | Literal["dynamic"] = Field(
        1024.0, description='a number above 0, or "dynamic"'
    )
    pretrained: bool | Annotated[str, Field(min_length=1)] = Field(
        False, description="true, false, or the path of a run or a weights file in quotes"
    )
    crop_pct: CropShare | None = Field(None, description="the crop's share of the resized picture, from 0.1 to 2")
    interpolation: Interpolation | None = Field(None, description='"bilinear", "bicubic" or "random"')
    resize_mode: ResizeMode | None = Field(None, description='"crop", "squash" or "pad"')
    mean: tuple[float, float, float] | None = Field(None, description="three numbers, such as [0.5, 0.5, 0.5]")
    std: tuple[Positive, Positive, Positive] | None = Field(
        None, description="three numbers above 0, such as [0.5, 0.5, 0.5]"
    )
    freeze: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        (), description='"all-but-head", or a list of names and patterns, such as ["conv1", "layer[12]"]'
    )
    head_lr_factor: float = Field(1.0, gt=0, description="a number above 0")
    layer_decay: float = Field(1.0, gt=0, le=1, description="a number above 0, such as 0.75, or 1 for none")
    blurpool: Blurpool = Field(False, description='true, false or "convs"')
    init_bn0: bool = Field(True, description=_SWITCH)
    no_bn_wd: bool = Field(True, description=_SWITCH)
    no_bias_wd: bool = Field(False, description=_SWITCH)

    optimizer: str = Field(
        "sgd",
        pattern=_OPTIMIZER,
        description='"sgd", "apex-sgd", "adamw", "lars", "muon", "torch:NAME", "timm:NAME" or "module:function"',
    )
    optimizer_options: dict[str, Any] = Field(
        {}, description="a table of the optimizer's own arguments, such as {betas = [0.9, 0.99]}"
    )
    momentum: float = Field(0.9, ge=0, lt=1, description=_FRACTION)
    max_momentum: float = Field(0.0, ge=0, lt=1, description=_FRACTION)
    nesterov: bool = Field(False, description=_SWITCH)
    beta2: float = Field(0.999, ge=0, lt=1, description=_FRACTION)
    lars_trust: float = Field(0.001, gt=0, description="a number above 0")
    weight_decay: float = Field(1e-4, ge=0, lt=1, description=_FRACTION)
    decoupled_decay: bool = Field(False, description=_SWITCH)
    clip_grad: float = Field(0.0, ge=0, description=f"the gradient's largest norm: {_OR_OFF}")
    ema: float = Field(0.0, ge=0, lt=1, description="the decay a step, below 1, such as 0.999, or 0 for none")

    lr_shape: RateShape = Field(
        "constant", description='"constant", "linear", "cosine", "polynomial", "step" or "triangular"'
    )
    warmup_epochs: float = Field(0.0, ge=0, description="a number that is 0 or more")
    lr_floor: float = Field(0.0, ge=0, le=1, description="a share of lr, from 0 to 1")
    lr_power: float = Field(2.0, gt=0, le=100, description="a number above 0 and at most 100")
    lr_steps: tuple[Annotated[float, Field(gt=0)], ...] = Field((), description="a list of epochs, such as [30, 60]")
    lr_step_factor: float = Field(0.1, gt=0, le=1, description="a number above 0 and at most 1")

    loss: Literal["cross-entropy", "bce"] = Field("cross-entropy", description='"cross-entropy" or "bce"')
    class_weights: Literal["none", "balanced"] | tuple[Rate, ...] = Field(
        "none", description='"none", "balanced", or a list with a number for each class'
    )
    objective: str = Field("", pattern=_CODE, description=_CODE_IN_WORDS)
    teacher: str = Field("", description='a run, a file, "timm:NAME" or "hf:NAME" in quotes, or "" for none')
    teacher_resize: bool = Field(True, description=_SWITCH)
    teacher_arch: str = Field("", description="the teacher's network in quotes, for a file that does not name it")
    distill_weight: float = Field(0.5, gt=0, le=1, description="the teacher's share of the loss, above 0 and at most 1")
    distill_temperature: float = Field(1.0, gt=0, description="a number above 0")
    label_smoothing: float = Field(0.0, ge=0, lt=1, description=_FRACTION)
    mixup: float = Field(0.0, ge=0, le=100, description="the Beta distribution's alpha, such as 0.2, or 0 for none")
    cutmix: float = Field(0.0, ge=0, le=100, description="the Beta distribution's alpha, such as 1, or 0 for none")
    mix_switch: float = Field(0.5, ge=0, le=1, description="the share of batches that get cutmix, from 0 to 1")
    randaugment: int = Field(0, ge=0, le=30, description="a whole magnitude up to 30, such as 9, or 0 for none")
    randaugment_ops: int = Field(2, ge=1, le=16, description="a whole number from 1 to 16")
    flip: Flip = Field("random", description='"random", "alternating" or "none"')

    augment: str = Field("", pattern=_CODE, description=_CODE_IN_WORDS)
    color_jitter: float = Field(0.0, ge=0, le=1, description="a strength up to 1, such as 0.4, or 0 for none")
    random_erasing: float = Field(0.0, ge=0, le=1, description="the share of images that get it, from 0 to 1")

    classes: tuple[str, ...] = Field((), description="a list of class names, or the path of a file that lists them")
    fraction: float = Field(1.0, gt=0, le=1, description="the share of each class to train on, above 0 and at most 1")
    holdout: float = Field(
        0.0, ge=0, lt=1, description="the share of each class to validate on, below 1, such as 0.1, or 0 for none"
    )
    sampling: Literal["shuffle", "balanced"] = Field("shuffle", description='"shuffle" or "balanced"')

    callbacks: tuple[Annotated[str, Field(pattern=_CODE, min_length=1)], ...] = Field(
        (), description='a list of your callbacks, such as ["mine:Watch"]'
    )
    patience: int = Field(
        0, ge=0, description="the number of validations without gain that ends the run, or 0 for none"
    )
    flip_average: bool = Field(False, description=_SWITCH)
    val_every: int = Field(1, ge=1, description="a whole number of epochs from 1")
    stop_at: str = Field(
        "",
        pattern=r"^(top[15]=(100|[1-9][0-9]?(\.[0-9]+)?))?$",
        description='a target in percent, such as "top5=93" or "top1=75.9", or "" for none',
    )
    phases: tuple[Phase, ...]

    def __init__(self, /, **keys: Any) -> None:

        fill_recipe(self, keys, "Recipe")
        self.check_scale("Recipe")

    @staticmethod
    def load(name_or_path: str | Path) -> "Recipe":
        """Return the built-in recipe of this name, or the one in this TOML file."""
        from fastimagenet.recipe.load import load_recipe

        return load_recipe(name_or_path)

    def replace(self, /, **keys: Any) -> "Recipe":
        """Return a copy with other values. A phase's key changes in every phase, and `epochs` stretches the run."""
        from fastimagenet.recipe.load import load_recipe

        epochs = keys.pop("epochs", None)
        return load_recipe(self, keys, epochs)

    @field_validator("lr_steps", "class_weights", "classes", "mean", "std", mode="before")
    @classmethod
    def _as_tuple(cls, value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    @field_validator("callbacks", "freeze", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        # The layers of an nn.Sequential are named by number.
        return tuple(str(each) if type(each) is int else each for each in (value if type(value) is list else [value]))

    @field_validator("arch_options", "optimizer_options")
    @classmethod
    def _can_be_saved(cls, table: dict[str, Any]) -> dict[str, Any]:
        """A run keeps its recipe as TOML and its weights' description as JSON, and compares them when it resumes."""
        try:
            if json.loads(json.dumps(tomllib.loads(tomli_w.dumps(table)))) == table:
                return table
        except TypeError:
            pass
        raise ValueError("not only numbers, text, true and false, in lists and tables")

    @property
    def epochs(self) -> int:
        return sum(phase.epochs for phase in self.phases)

    @property
    def cost(self) -> float:
        """The pixels that training sees, in epochs at 224 x 224."""
        return sum((size / REFERENCE_SIZE) ** 2 for phase in self.phases for size in phase.sizes())

    @property
    def peak_rate(self) -> float:
        return max(rate for phase in self.phases for rate in phase.lr)

    def check_scale(self, origin: str) -> None:
        """This is apart from the other checks, since the recipe of a stored run has to open whatever its mean."""
        if self.mean and self.std and (fault := scale_fault(self.mean, self.std)):
            raise RecipeError(f"{origin}: {fault}")

    def user_code(self) -> list[tuple[str, str]]:
        """Return each key that names code of the user's, with its `module:function`."""
        named = [(key, getattr(self, key)) for key in ("arch", "objective", "optimizer", "augment", "teacher_arch")]
        return [
            (key, name) for key, name in named + [("callbacks", each) for each in self.callbacks] if is_reference(name)
        ]

    def input_sizes(self) -> list[int]:
        """Every square size that the network is given."""
        return sorted({size for phase in self.phases for size in (*phase.sizes(), phase.val_size)})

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
        changes: dict[str, Any] = {"ranks": ranks, "phases": tuple(phases), "ema": self.ema**factor}
        if self.decoupled_decay:  # it follows no rate, and has to do in fewer steps what it did in many
            changes["weight_decay"] = 1 - (1 - self.weight_decay) ** factor
        return self.model_copy(update=changes)

    def stretched(self, epochs: SupportsIndex) -> Self:
        """The same recipe over `epochs`. Phases, warm-up and rate steps keep their shares, and no phase vanishes."""
        if not isinstance(epochs, SupportsIndex):
            raise RecipeError(f"epochs cannot be {epochs!r}. Make it a whole number.")
        epochs = operator.index(epochs)
        count = len(self.phases)
        if not count <= epochs <= MAX_EPOCHS:
            too_few = f"each of the recipe's {count} phases needs an epoch" if count > 1 else "a run needs an epoch"
            cause = too_few if epochs < count else f"the limit is {MAX_EPOCHS}"
            raise RecipeError(f"Cannot run {epochs} epochs: {cause}. Give {count} to {MAX_EPOCHS}.")
        factor = epochs / self.epochs
        phases = []
        begin = 0
        ends = itertools.accumulate(phase.epochs for phase in self.phases)
        for number, (phase, written_end) in enumerate(zip(self.phases, ends, strict=True), 1):
            end = min(max(int(written_end * factor + 0.5), begin + 1), epochs - (count - number))
            phases.append(phase.model_copy(update={"epochs": end - begin}))
            begin = end
        warmup, *steps = (round(epoch * factor, 9) for epoch in (self.warmup_epochs, *self.lr_steps))
        return self.model_copy(update={"phases": tuple(phases), "warmup_epochs": warmup, "lr_steps": tuple(steps)})

    def warnings(self) -> list[str]:
        return list(doubts(self))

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


PHASE_KEYS = [key for key in Phase.model_fields if key != "start_size"]  # that is written as size = [first, last]
TOP_KEYS = [key for key in Recipe.model_fields if key != "phases"]
TABLE_KEYS = ("arch_options", "optimizer_options")
# What these keys follow until a recipe sets them, in the order in which they are filled.
FOLLOWS = {"source": "size", "val_size": "size", "val_source": "source"}
_FIRST_WORD = re.compile(r'^[ \t]*(?:"([^"\n]+)"|(\S+))', re.MULTILINE)
# Names that other tools use, which no spelling check would connect with ours.
_KNOWN_AS = {
    "learning_rate": "lr",
    "bs": "batch",
    "wd": "weight_decay",
    "model": "arch",
    "gpus": "ranks",
    "sz": "size",
    "scheduler": "lr_shape",
    "sched": "lr_shape",
    "lr_schedule": "lr_shape",
    "milestones": "lr_steps",
    "gamma": "lr_step_factor",
    "min_lr": "lr_floor",
    "tta": "flip_average",
    "target": "stop_at",
    "grad_clip": "clip_grad",
    "ema_decay": "ema",
    "opt": "optimizer",
    "aa": "randaugment",
    "batch_size": "batch",
    "image_size": "size",
    "img_size": "size",
    "warmup": "warmup_epochs",
    "smoothing": "label_smoothing",
    "stochastic_depth": "drop_path",
    "stochastic_depth_prob": "drop_path",
    "drop_rate": "arch_options",
    "dropout": "arch_options",
    "model_kwargs": "arch_options",
    "opt_kwargs": "optimizer_options",
    "head_lr": "head_lr_factor",
    "reprob": "random_erasing",
}


def fill_recipe(recipe: Recipe, keys: Mapping[str, Any], origin: str) -> None:
    """Check `keys` and initialise `recipe` with them. Errors begin with `origin`."""
    top = as_plain(keys)
    written = top.pop("phases", None)
    check_keys(top, TOP_KEYS, origin)
    if not is_list_of_tables(written):
        example = "phases=[{'epochs': 1, 'size': 224, 'batch': 64, 'lr': 0.1}]"
        raise RecipeError(f"{origin} has no phases. Give a list of dicts, such as {example}.")
    if isinstance(top.get("classes"), str):
        top["classes"] = _read_classes(top["classes"], origin)
    phases = []
    carried = {}
    for number, own in enumerate(written, 1):
        place = f"{origin}, phase {number}"
        if start := own.pop("start_size", None):  # as a Phase has it
            own["size"] = [start, own.get("size")]
        check_keys(own, PHASE_KEYS, place)
        carried.update(own)
        filled = dict(carried)
        if isinstance(ramp := filled.get("size"), list) and len(ramp) == 2:
            filled["start_size"], filled["size"] = ramp
            carried["size"] = ramp[1]
        for key, leader in FOLLOWS.items():
            filled.setdefault(key, filled.get(leader))
        phases.append(Phase.__new__(Phase))
        _initialise(phases[-1], filled, place)
    _initialise(recipe, {**top, "phases": tuple(phases)}, origin)
    if contradiction := next(contradictions(recipe), None):
        raise RecipeError(f"{origin}: {contradiction}")


def as_plain(value: Any) -> Any:
    """Return a copy in TOML's types: paths become text, tuples become lists, and NumPy's values become Python's."""
    if isinstance(value, Phase):
        return as_plain(value.model_dump())
    if isinstance(value, Mapping):
        return {key: as_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_plain(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) for each in value)


def check_keys(keys: Iterable[str], allowed: list[str], place: str, *, in_toml: bool = False) -> None:
    for key in keys:
        if key in allowed:
            continue
        if key in TOP_KEYS:
            where = "above the first [[phase]]" if in_toml else "out of the phases"
            raise RecipeError(f"{place}: {key!r} holds for the whole run. Move it {where}.")
        if key in PHASE_KEYS:
            where = "below a [[phase]] line" if in_toml else "into one of the phases"
            raise RecipeError(f"{place}: {key!r} belongs to a phase. Move it {where}.")
        word = str(key).lower()
        known = [*TOP_KEYS, *PHASE_KEYS, "phase" if in_toml else "phases"]
        advice = did_you_mean(_KNOWN_AS.get(word, word), known) or f" The keys here are {', '.join(allowed)}."
        raise RecipeError(f"{place}: unknown key {key!r}.{advice}")


def _initialise(table: Phase | Recipe, keys: dict[str, Any], place: str) -> None:
    try:
        return BaseModel.__init__(table, **keys)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    if key in ("start_size", "size") and "start_size" in keys:
        key = "size"
        keys = {"size": [keys["start_size"], keys.get("size")]}
    expected = type(table).model_fields[key].description
    if key in TABLE_KEYS:
        expected = f"{expected}, that holds only numbers, text, true and false, and lists of them"
    if key not in keys:
        raise RecipeError(f"{place}: {key} is missing. Add it as {expected}.")
    raise RecipeError(f"{place}: {key} cannot be {keys[key]!r}. Make it {expected}.")


def _read_classes(path: str, origin: str) -> list[str]:
    """Return the first word of each line, or a name in double quotes."""
    remedy = 'Give a UTF-8 file with a class on each line, or a list such as ["cat", "dog"].'
    try:
        text = user_path(path).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise RecipeError(f"{origin}: cannot read the classes in {path}: {cause}. {remedy}") from None
    names = [quoted or word for quoted, word in _FIRST_WORD.findall(unicodedata.normalize("NFC", text))]
    if not names:
        raise RecipeError(f"{origin}: {path} lists no classes. {remedy}")
    return names
