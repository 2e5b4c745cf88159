"""`fastimagenet probe`"""

from typing import Annotated

import typer

from fastimagenet.cli.arguments import DataAnywhere, taking_options
from fastimagenet.cli.output import print_json
from fastimagenet.cli.train import loading_libraries
from fastimagenet.distributed.ranks import is_first_rank
from fastimagenet.inference.options import ProbeOptions


@taking_options(ProbeOptions.model_fields, ProbeOptions)
def probe(
    data: DataAnywhere,
    weights: Annotated[str, typer.Option(metavar="RUN|FILE|timm:NAME|hf:NAME", help="The network to keep frozen.")],
    out: Annotated[
        str | None, typer.Option(metavar="RUN", help="Keep the network with the linear classifier as a run.")
    ] = None,
    neighbours: Annotated[
        int, typer.Option("--neighbours", "--neighbors", min=1, metavar="K", help="How many training images vote.")
    ] = 20,
    cache: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Where features are kept.  [default: ~/.cache/fastimagenet/features]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,  # as other commands take it
    *,
    options: ProbeOptions,
) -> None:
    """Score a frozen network's features with k-NN and a linear classifier.

    Each image goes through the network once, alone or under torchrun. It prints JSON.

    Example: fastimagenet probe /data/packed --weights hf:facebook/dinov2-small --out runs/probe
    """
    with loading_libraries():
        from fastimagenet.runs.locate import find_store

        find_store(data)  # a mistyped path is reported before the seconds that importing torch takes
        from fastimagenet.training.probe import probe as probe_in_python
    result = probe_in_python(data, weights, out=out, neighbours=neighbours, cache=cache, **dict(options))
    if is_first_rank():
        print_json(result._asdict())
