"""`fastimagenet train`"""

import gc
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from fastimagenet.cli.arguments import SCHEDULE, DataAnywhere, Epochs, Overrides, taking_options
from fastimagenet.distributed.ranks import under_torchrun
from fastimagenet.errors import UserError
from fastimagenet.options import TRAIN_OPTIONS, Options
from fastimagenet.runs import LongerRunError


@taking_options(TRAIN_OPTIONS)
def train(
    data: DataAnywhere,
    schedule: Annotated[str, SCHEDULE],
    out: Annotated[
        str, typer.Option(metavar="RUN", help="The run folder, or an s3:// address. The same command resumes it.")
    ],
    overrides: Overrides = None,
    epochs: Epochs = None,
    seed: Annotated[
        int | None,
        typer.Option(help="Decides the initial weights, order, crops and dropout.  [default: 0, or the checkpoint's]"),
    ] = None,
    *,
    options: Options,
) -> None:
    """Train in this process, alone or as one of torchrun's ranks.

    Example: fastimagenet train /data/packed --schedule dawn-1-machine --out runs/first
    """
    keywords: dict[str, Any] = dict(options, exit_when_stuck=True, started=time.monotonic())
    with loading_libraries():
        from fastimagenet.data.loader.kernel_cache import start_compiling
        from fastimagenet.recipe import load_recipe
        from fastimagenet.runs.locate import find_store

        # A mistyped recipe or path is reported before the seconds that importing torch takes.
        load_recipe(schedule, overrides or (), epochs)
        find_store(data)
        start_compiling()  # beside the import of torch
        from fastimagenet.api import train as train_in_python
    train_in_python(data, schedule, out, overrides=overrides or (), epochs=epochs, seed=seed, **keywords)


@contextmanager
def completing_advice(typed: Sequence[str]) -> Iterator[None]:
    """Turn the options that would lengthen a run into a whole command. torchrun's own words are not known here."""
    try:
        yield
    except LongerRunError as error:
        cause, _, added = str(error).partition(LongerRunError.ADD)
        if any(word.partition("=")[0] == "--cool-down" for word in typed):
            raise UserError(f"{cause.rpartition('. To ')[0]}. For a longer cool-down, choose another --out.") from None
        if under_torchrun() or typed[0] == "legacy":
            raise
        end = typed.index("--") if "--" in typed else len(typed)
        words = [
            "fastimagenet",
            *_without(("--out", "--continue-from"), typed[:end]),
            *shlex.split(added),
            *typed[end:],
        ]
        raise UserError(f"{cause}use:\n  {shlex.join(words)}") from None


def _without(options: Sequence[str], typed: Sequence[str]) -> Iterator[str]:
    words = iter(typed)
    for word in words:
        if word in options:
            next(words)
        elif word.partition("=")[0] not in options:
            yield word


@contextmanager
def loading_libraries() -> Iterator[None]:
    """Keep the garbage collector off torch's and numba's objects, which last as long as the process.

    Visiting them again and again, and once more at exit, takes about two seconds.
    """
    if "torch" in sys.modules:  # another program has called this, and its objects are not ours to keep
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
