"""`fastimagenet export`"""

from pathlib import Path
from typing import Annotated

import typer

from fastimagenet.cli.arguments import local_path
from fastimagenet.cli.output import Json, print_json
from fastimagenet.errors import printable


def export(
    weights: Annotated[str, typer.Argument(metavar="RUN|FILE", help="A run folder, its weights, or a checkpoint.")],
    out: Annotated[Path, typer.Option(parser=local_path, metavar="DIR", help="The folder to write.")],
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write model.onnx.")] = False,
    arch: Annotated[str | None, typer.Option(help="module:function, to allow importing a network of your own.")] = None,
    as_json: Json = False,
) -> None:
    """Write weights that stock torchvision, timm or transformers loads.

    The class names and the preprocessing lie beside them.

    Example: fastimagenet export runs/first --out exported --onnx
    """
    from fastimagenet.models.export import export as write

    names = write(weights, out, arch=arch, onnx=onnx)
    if as_json:
        print_json({"folder": str(out), "files": names})
    else:
        print(printable(f"Wrote {', '.join(names)} in {out}."))
