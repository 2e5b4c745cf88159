"""`fastimagenet demo`"""

import logging
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from fastimagenet.cli.arguments import local_path
from fastimagenet.cli.report import report
from fastimagenet.launchers.job import Job

TRAIN_PER_CLASS = 160
VAL_PER_CLASS = 40
PROCESSES = 2

log = logging.getLogger(__name__)


def demo(
    out: Annotated[
        Path | None,
        typer.Option(
            parser=local_path, metavar="DIR", help="Keep the store and the run here.  [default: keep nothing]"
        ),
    ] = None,
) -> None:
    """Run the whole job on synthetic images.

    It draws, packs, trains and reports, in under a minute on two cores.

    Example: fastimagenet demo --out demo-run
    """
    from fastimagenet.data.prepare import pack
    from fastimagenet.data.synthetic import CLASSES, draw_image_set
    from fastimagenet.launchers.local import run_ranks

    with tempfile.TemporaryDirectory(prefix="fastimagenet-demo-") as scratch:
        images = Path(scratch) / "images"
        data = (out or Path(scratch)) / "data"
        run = (out or Path(scratch)) / "run"
        log.info("Drawing a synthetic image set: %d classes of coloured shapes. This is not ImageNet.", len(CLASSES))
        draw_image_set(images, TRAIN_PER_CLASS, VAL_PER_CLASS)
        pack(images, data, recipes="demo")
        run_ranks(Job(data=str(data), schedule="demo", run=str(run), procs=PROCESSES))
        print(f"\nAccuracy on synthetic images, where chance is {100 // len(CLASSES)}% top-1:")
        report([str(run)], "top1=80")
    if not out:
        log.info("The demo's files are removed. To keep them: fastimagenet demo --out demo-run")
