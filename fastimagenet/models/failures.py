"""Turning a network's failure on some input into a message with a remedy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from fastimagenet.distributed.world import is_lost_peer
from fastimagenet.errors import UserError, first_line, raised_by_user, some_of
from fastimagenet.recipe import Phase, Recipe


@contextmanager
def explained(what: str, for_memory: str, otherwise: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, AssertionError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise UserError(f"{what} does not fit in memory. {for_memory}") from None
        if is_lost_peer(error) or isinstance(error, UserError):
            raise
        if raised_by_user(error) and not isinstance(error, torch._dynamo.exc.TorchDynamoException):
            error.add_note(f"This happened in: {what}.")
            raise
        if isinstance(error, torch._dynamo.exc.TorchDynamoException):
            otherwise = "torch.compile needs a C++ compiler and a network that it can trace. Use --compile off."
        raise UserError(f"{what} fails: {first_line(error)}.\n{otherwise}") from None


def explained_training(recipe: Recipe, number: int, phase: Phase, rescaled: bool) -> AbstractContextManager[None]:
    what = f"Phase {number} ({recipe.arch} on {phase.batch} images of {phase.size} pixels)"
    return explained(what, memory_advice(recipe, rescaled), shape_advice(recipe, "size or batch"))


def shape_advice(recipe: Recipe, keys: str) -> str:
    advice = f"Change that phase's {keys}, or the arch."
    sizes = recipe.input_sizes()
    if len(sizes) > 1:
        advice += f" If it has a fixed input size, it cannot take all of this recipe's: {some_of(sizes)}."
    return advice


def memory_advice(recipe: Recipe, rescaled: bool) -> str:
    phases = recipe.phases
    if any(phase.batch % 2 for phase in phases):
        return "Lower its batch or size, and raise ranks to keep the global batch."
    halves = " ".join(f"--set phase.{n}.batch={phase.batch // 2}" for n, phase in enumerate(phases, 1))
    # --set applies to the recipe as written, so the rates that --rescale gave have to be spelt out.
    rates = "".join(f" --set 'phase.{n}.lr={list(each.lr)}'" for n, each in enumerate(phases, 1)) * rescaled
    how = "In place of --rescale, this keeps" if rescaled else "This keeps"
    return (
        f"{how} the global batch and rates, in passes of half the size:\n"
        f"  --set ranks={2 * recipe.ranks} {halves}{rates}"
    )
