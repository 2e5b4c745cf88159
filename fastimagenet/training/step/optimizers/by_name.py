"""Finding the optimizer that a recipe names as `torch:NAME`, `timm:NAME` or `module:function`."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from fastimagenet import user_code
from fastimagenet.errors import UserError, did_you_mean
from fastimagenet.extras import require


def find_optimizer(reference: str, options: Collection[str]) -> Callable[..., Any]:
    """Return a function of (parameter_groups, lr=..., **options) that builds the optimizer."""
    make: Any
    library, _, name = reference.partition(":")
    if library == "torch":
        classes = {
            key: each for key, each in vars(torch.optim).items() if isinstance(each, type) and key != "Optimizer"
        }
        make = checked = {key.lower(): each for key, each in classes.items()}.get(name.lower())
        if make is None:
            raise UserError(
                f"torch has no optimizer {name!r}.{did_you_mean(name, classes)} It has {', '.join(classes)}."
            )
    elif library == "timm":
        timm, name = require("timm.optim", "timm", "a timm: optimizer"), name.lower()
        if (plain := name.removeprefix("lookahead_")) not in (known := timm.list_optimizers()):
            advice = did_you_mean(plain, known) or " timm.optim.list_optimizers() gives the names."
            raise UserError(f"timm has no optimizer {name!r}.{advice}")
        try:
            checked = timm.get_optimizer_class(plain, bind_defaults=False)
        except (ImportError, AssertionError) as error:
            raise UserError(f"optimizer {reference!r} cannot run here: {error}. Choose another.") from None
        make = partial(timm.create_optimizer_v2, opt=name)
    else:
        make = checked = user_code.load("optimizer", reference)
    # timm would drop some options that an optimizer lacks, without a word.
    _check_arguments(reference, checked, options)
    return make


def _check_arguments(reference: str, make: Any, options: Collection[str]) -> None:
    try:
        signature = inspect.signature(make)
        signature.bind([], lr=0.1, **dict.fromkeys(options))
    except TypeError as error:
        known = list(signature.parameters)[1:] if callable(make) else []
        advice = "".join(did_you_mean(name, known) for name in options if name not in known)
        call = ", ".join(["parameter_groups", *(f"{name}=..." for name in ("lr", *options))])
        raise UserError(
            f"optimizer {reference!r} cannot be called with ({call}): {error}.{advice} Check optimizer_options, and "
            "that it takes the groups and lr."
        ) from None
