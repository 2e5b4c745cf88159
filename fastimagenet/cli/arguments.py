"""What several commands' definitions share."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fastimagenet.distributed.ranks import DeviceChoice
from fastimagenet.options import CompileChoice, KernelChoice, RendererName
from fastimagenet.utils.files import user_path


def local_path(given: str | Path) -> Path:
    """The parser of every argument that names a file or a folder on this machine."""
    if "://" in str(given):
        raise typer.BadParameter(f"{given} is not on this machine. Give a local path.")
    return user_path(given)


Data = Annotated[
    Path, typer.Argument(parser=local_path, metavar="DATA", help="A store made by `prep resize-imagenet`.")
]
DataAnywhere = Annotated[str, typer.Argument(metavar="DATA", help="A packed store: a folder, or an s3:// address.")]
ClusterFile = Annotated[
    Path, typer.Argument(parser=local_path, metavar="CLUSTER.toml", help="The machines; see the files in launch/.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change the recipe: precision=bf16, min_scale=0.2, phase.2.lr=0.5."
    ),
]
Epochs = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Stretch or shrink the recipe to this many epochs in all.")
]
Device = Annotated[DeviceChoice, typer.Option(help="auto takes a GPU if there is one.")]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Loader threads a process.  [default: its share of the cores]")
]
Gpus = Annotated[int | None, typer.Option(min=1, help="GPUs to use.  [default: all]")]
Procs = Annotated[int | None, typer.Option(min=1, max=1024, help="Use this many CPU processes instead.")]
Rescale = Annotated[
    bool, typer.Option("--rescale", help="Keep the batch a process and scale the rate, not the global batch.")
]
LoaderChoice = Annotated[RendererName, typer.Option(help="Where the pixels are made. auto chooses by phase.")]
Compile = Annotated[
    CompileChoice | None,
    typer.Option(
        "--compile",
        help="torch.compile: auto compiles the shapes that repay it.  [default: auto on a GPU; off on a CPU, or with "
        "--cuda-graphs or --no-cuda-graphs]",
    ),
]
CudaGraphs = Annotated[
    bool | None,
    typer.Option(
        "--cuda-graphs/--no-cuda-graphs",
        show_default=False,
        help="Use CUDA graphs even if they are no faster, or never. They have to agree with the plain step.  "
        "[default: use them if they are faster]",
    ),
]
KernelsOption = Annotated[
    KernelChoice, typer.Option(help="What runs a ResNet's layers. auto takes the fastest on a GPU, and torch on a CPU.")
]
HalfOnCpu = Annotated[
    bool, typer.Option("--half-on-cpu", help="Use the recipe's fp16 or bf16 on a CPU, even where that is slower.")
]
Timeout = Annotated[int, typer.Option(min=1, metavar="SECONDS", help="How long to wait for a silent rank or machine.")]


def command_group(about: str, example: str) -> typer.Typer:
    return typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=f"{about}\n\nExample: fastimagenet {example}")


def as_words(command: Any, given: Mapping[str, Any], leave_out: Collection[str]) -> list[str]:
    """Return, as words of a command line, the options in `given` that differ from `command`'s defaults."""
    words = []
    for parameter in command.params:
        value = given.get(parameter.name, parameter.default)
        if parameter.name not in leave_out and value != parameter.default:
            for each in value if parameter.multiple else [value]:
                name = (parameter.secondary_opts if each is False else parameter.opts)[0]
                words.append(name if isinstance(each, bool) else f"{name}={each}")
    return words
