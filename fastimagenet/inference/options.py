"""The options that all commands which run trained weights have in common, for Python and the command line alike."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, TypeVar, get_args

from fastimagenet.distributed.ranks import DeviceChoice
from fastimagenet.errors import UserError, did_you_mean

VAL_BATCH = 128

Function = TypeVar("Function", bound=Callable[..., Any])
Precision = Literal["fp32", "fp16", "bf16"]

_OWN = "  [default: the weights' own]"
_AS_THE_RUN = "  [default: as the run validated]"
_Triple = tuple[float, float, float] | None


class Flag:
    """An option's default, and how the command line shows it. `typed` is its type there, where that is narrower."""

    def __init__(self, text: str, default: object = None, typed: object = None, **for_typer: object) -> None:
        self.default = default
        self.typed = typed
        self.for_typer: dict[str, Any] = {"help": text, **for_typer}


class InferenceOptions(TypedDict, total=False):
    """The docstring of `evaluate` explains them."""

    size: Annotated[int | None, Flag("The crop." + _OWN, min=8, max=8192)]
    source: Annotated[
        int | Literal["full"] | None,
        Flag("The stored size to crop from.  [default: a run's own, or the largest]", typed=str | None),
    ]
    rect: Annotated[bool | None, Flag("Rectangular crops." + _AS_THE_RUN)]
    flip_average: Annotated[bool | None, Flag("Add each mirror image's outputs." + _AS_THE_RUN)]
    arch: Annotated[
        str | Callable[..., Any] | None, Flag("The network, for a file that does not name it.", typed=str | None)
    ]
    crop_pct: Annotated[float | None, Flag("The crop's share of the resized picture." + _OWN, metavar="SHARE")]
    interpolation: Annotated[Literal["bilinear", "bicubic"] | None, Flag("The resizing filter." + _OWN)]
    resize_mode: Annotated[Literal["crop", "squash", "pad"] | None, Flag("How a picture is made square." + _OWN)]
    mean: Annotated[
        Sequence[float] | None, Flag("For pixels from 0 to 1, with --std." + _OWN, typed=_Triple, metavar="R G B")
    ]
    std: Annotated[Sequence[float] | None, Flag("With --mean.", typed=_Triple, metavar="R G B")]
    batch: Annotated[int, Flag("Images a batch.", VAL_BATCH, min=1)]
    precision: Annotated[Precision, Flag("The network's format.", "fp32")]
    device: Annotated[DeviceChoice, Flag("auto takes a GPU if there is one.", "auto")]
    workers: Annotated[int | None, Flag("Loader threads a process.  [default: its share of the cores]", min=1)]


_DECLARED = {name: get_args(hint) for name, hint in InferenceOptions.__annotations__.items()}


def spelling_out_options(annotate: Callable[[Any, Flag], Any] = lambda kind, _: kind) -> Callable[[Function], Function]:
    """Return a decorator that lists the options in a function's signature, in place of its `**options`."""
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=flag.default, annotation=annotate(kind, flag))
        for name, (kind, flag) in _DECLARED.items()
    ]

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *options])
        return function

    return decorate


def completed(given: Mapping[str, Any]) -> InferenceOptions:
    """Return the `given` options with the defaults of the others, or say which of them is wrong."""
    for name in given.keys() - _DECLARED.keys():
        raise UserError(f"There is no option {name!r}.{did_you_mean(name, _DECLARED) or ' Leave it out.'}")
    options: Any = {name: given.get(name, flag.default) for name, (_, flag) in _DECLARED.items()}
    require_choice("precision", options["precision"], get_args(Precision))
    require_choice("device", options["device"], get_args(DeviceChoice))
    for name in ("batch", "size", "workers"):
        require_count(name, options[name])
    if options["source"]:
        from fastimagenet.data.store.format import parse_size  # it imports NumPy, which --help does without

        options["source"] = parse_size(str(options["source"]))
    if options["resize_mode"] in ("squash", "pad"):
        if options["rect"]:
            raise UserError(f"--resize-mode {options['resize_mode']} makes every picture a square. Leave out --rect.")
        options["rect"] = False
    return options


def require_choice(name: str, value: str, allowed: Iterable[str]) -> None:
    if value not in allowed:
        raise UserError(f"{name} cannot be {value!r}. Make it one of {', '.join(allowed)}.")


def require_count(name: str, number: int | None) -> None:
    if number is not None and number < 1:
        raise UserError(f"{name} cannot be {number}. Make it 1 or more.")
