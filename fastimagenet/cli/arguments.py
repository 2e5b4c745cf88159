"""The arguments that several commands share, and the command line's options that a model of options generates."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from fastimagenet.options import BaseOptions, Options, flag_of
from fastimagenet.utils.files import user_path

Command = Callable[..., None]


def taking_options(names: Collection[str], model: type[BaseOptions] = Options) -> Callable[[Command], Command]:
    """Give a command these fields of `model` on its command line, and their values as its parameter `options`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**given: Any) -> None:
            options = model.checked({name: given.pop(name) for name in names})
            command(**given, options=options)

        parameters: list[inspect.Parameter] = []
        for own in inspect.signature(command).parameters.values():
            parameters += (_option(model, name) for name in names) if own.name == "options" else [own]
        with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return with_options

    return decorate


def _option(model: type[BaseOptions], name: str) -> inspect.Parameter:
    field = model.model_fields[name]
    # Given a name, typer makes no --no-NAME, which a switch that is off by default does not need.
    flags = [flag_of(name)] if field.default is False else []
    limits = {key: getattr(each, key) for each in field.metadata for key in ("ge", "le") if hasattr(each, key)}
    option = typer.Option(
        *flags,
        help=field.description,
        metavar=field.title,
        min=limits.get("ge"),
        max=limits.get("le"),
        show_default=field.default is not None,
    )
    kind = field.annotation
    if get_origin(kind) is not Literal and len(set(get_args(kind)) - {NoneType}) > 1:
        kind = str  # typer takes no choice of types, so the model reads the text
    return model.parameter(name).replace(annotation=Annotated[kind, option])


def local_path(given: str | Path) -> Path:
    """The parser of every argument that names a file or a folder on this machine."""
    if "://" in str(given):
        raise typer.BadParameter(f"{given} is not on this machine. Give a local path.")
    return user_path(given)


def command_group(about: str, example: str) -> typer.Typer:
    return typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=f"{about}\n\nExample: fastimagenet {example}")


Data = Annotated[
    Path, typer.Argument(parser=local_path, metavar="DATA", help="A store made by `prep resize-imagenet`.")
]
DataAnywhere = Annotated[str, typer.Argument(metavar="DATA", help="A packed store: a folder, or an s3:// address.")]
SCHEDULE = typer.Option("--schedule", metavar="SCHEDULE", help="A built-in name or a TOML file.")
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change the recipe: precision=bf16, min_scale=0.2, phase.2.lr=0.5."
    ),
]
Epochs = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Stretch or shrink the recipe to this many epochs in all.")
]
Gpus = Annotated[int | None, typer.Option(min=1, help="GPUs to use.  [default: all]")]
Procs = Annotated[int | None, typer.Option(min=1, max=1024, help="Use this many CPU processes instead.")]
