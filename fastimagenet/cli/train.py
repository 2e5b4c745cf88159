"""`fastimagenet train`"""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

import fastimagenet
from fastimagenet.cli.arguments import (
    Compile,
    CudaGraphs,
    DataAnywhere,
    Device,
    Epochs,
    HalfOnCpu,
    KernelsOption,
    LoaderChoice,
    Overrides,
    Rescale,
    Timeout,
    Workers,
)
from fastimagenet.options import Options


def train(
    data: DataAnywhere,
    schedule: Annotated[str, typer.Option("--schedule", metavar="SCHEDULE", help="A built-in name or a TOML file.")],
    out: Annotated[
        str, typer.Option(metavar="RUN", help="The run folder, or an s3:// address. The same command resumes it.")
    ],
    overrides: Overrides = None,
    epochs: Epochs = None,
    seed: Annotated[
        int | None,
        typer.Option(help="Decides the initial weights, order, crops and dropout.  [default: 0, or the checkpoint's]"),
    ] = None,
    rescale: Rescale = False,
    continue_from: Annotated[
        str | None,
        typer.Option(metavar="CHECKPOINT", help="Begin where another run's checkpoint is."),
    ] = None,
    device: Device = "auto",
    workers: Workers = None,
    loader: LoaderChoice = "auto",
    compile_choice: Compile = None,
    cuda_graphs: CudaGraphs = None,
    kernels: KernelsOption = "auto",
    half_on_cpu: HalfOnCpu = False,
    log_every: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Steps between metrics.  [default: 50; 10 on a CPU]")
    ] = None,
    checkpoint_minutes: Annotated[
        float, typer.Option(min=0, help="Save this often, as well as after each epoch.")
    ] = Options.checkpoint_minutes,
    watch_spot: Annotated[
        bool, typer.Option("--watch-spot", help="On an EC2 spot instance, save and stop at its interruption notice.")
    ] = False,
    timeout: Timeout = Options.timeout,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Write event files to RUN/tensorboard.")] = False,
    wandb: Annotated[str | None, typer.Option(metavar="PROJECT", help="Log to this Weights & Biases project.")] = None,
    mlflow: Annotated[str | None, typer.Option(metavar="EXPERIMENT", help="Log to this MLflow experiment.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Trace a few steps into RUN/trace.json.gz.")] = False,
) -> None:
    """Train in this process, alone or as one of torchrun's ranks.

    Example: fastimagenet train /data/packed --schedule dawn-1-machine --out runs/first
    """
    started = time.monotonic()
    with _loading_libraries():
        check_inputs(data, schedule, overrides, epochs)
        from fastimagenet.data.loader.kernel_cache import start_compiling

        start_compiling()  # beside the import of torch
        train_in_python = fastimagenet.train
    train_in_python(
        data,
        schedule,
        out,
        overrides=overrides or (),
        epochs=epochs,
        seed=seed,
        device=device,
        workers=workers,
        loader=loader,
        compile=compile_choice,
        cuda_graphs=cuda_graphs,
        kernels=kernels,
        half_on_cpu=half_on_cpu,
        rescale=rescale,
        log_every=log_every,
        checkpoint_minutes=checkpoint_minutes,
        watch_spot=watch_spot,
        timeout=timeout,
        continue_from=continue_from,
        tensorboard=tensorboard,
        wandb=wandb,
        mlflow=mlflow,
        profile=profile,
        exit_when_stuck=True,
        started=started,
    )


@contextmanager
def _loading_libraries() -> Iterator[None]:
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


def check_inputs(data: str, schedule: str, overrides: list[str] | None, epochs: int | None = None) -> None:
    """Catch a mistyped path or recipe before the seconds that importing torch takes."""
    from fastimagenet.recipe import load_recipe
    from fastimagenet.runs.locate import find_store

    load_recipe(schedule, overrides or (), epochs)
    find_store(data)
