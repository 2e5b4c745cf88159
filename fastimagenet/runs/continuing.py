"""The checkpoint that --continue-from names, and the recipe that --cool-down makes for it."""

from collections.abc import Iterable
from typing import NamedTuple

from fastimagenet.errors import UserError
from fastimagenet.options import Options
from fastimagenet.recipe import Recipe
from fastimagenet.recipe.continuing import cooled_down
from fastimagenet.runs.inputs import CONTINUED, Inputs, ReadWeights
from fastimagenet.runs.locate import absolute
from fastimagenet.runs.origin import read_origin
from fastimagenet.runs.run_folder import CHECKPOINTS_NAME, INFO_NAME, KEPT_NAME, RunFolder, is_checkpoint
from fastimagenet.storage import LocalPath, location_of


class Parent(NamedTuple):
    """The checkpoint that a run begins at."""

    address: str
    record: ReadWeights | None  # which a run of an earlier version lacks


def find_parent(options: Options, begun: Iterable[Inputs | None]) -> Parent | None:
    """A run folder stands for its newest checkpoint, or for the one that the `begun` runs took from it."""
    if parent := recorded_parent(options, begun):
        return parent
    if not options.continue_from:
        if options.cool_down:
            raise UserError("--cool-down begins at another run's checkpoint. Name that with --continue-from.")
        return None
    address = absolute(options.continue_from)
    location = location_of(address)
    if not location.exists():
        raise UserError(f"There is no run or checkpoint at {address}. Check --continue-from.")
    if location.exists(INFO_NAME):
        address = _newest_checkpoint(address)
    record = read_origin(address).record
    if not record.place:
        raise UserError(
            f"{address} is not a run folder or a whole checkpoint. Give --continue-from a run, or a file in its "
            f"{CHECKPOINTS_NAME}/ or {KEPT_NAME}/. To start from weights alone, use --set pretrained=FILE."
        )
    return Parent(address, record)


def recorded_parent(options: Options, begun: Iterable[Inputs | None]) -> Parent | None:
    """Return the checkpoint that one of the `begun` runs took, if `options` allow for it. It may be gone by now."""
    for inputs in begun:
        if inputs and (address := inputs.continued_from):
            folder = address.rpartition(f"/{CHECKPOINTS_NAME}/")[0]
            if not options.continue_from or absolute(options.continue_from) in (address, folder):
                return Parent(address, inputs.weights.get(CONTINUED))
    return None


def recipe_from(parent: Parent | None, recipe: Recipe, options: Options) -> Recipe:
    """Return the recipe that a run follows from `parent` on. Giving it that recipe again changes nothing."""
    if not (parent and parent.record and parent.record.place):
        return recipe
    done = parent.record.place[0]
    if options.cool_down:
        return cooled_down(recipe, done, options.cool_down)
    if done >= recipe.epochs:
        raise UserError(
            f"{parent.address} has done {done} epochs. Continue it with a longer recipe: --epochs counts those too."
        )
    return recipe


def _newest_checkpoint(run: str) -> str:
    location = location_of(run)
    names = RunFolder(location.path).file_names() if isinstance(location, LocalPath) else location.names()
    if not (newest := max(filter(is_checkpoint, names), default=None)):
        raise UserError(
            f"{run} has nothing in {CHECKPOINTS_NAME}/ to continue from. Give a file in its {KEPT_NAME}/, or start "
            "from its weights alone with --set pretrained=RUN."
        )
    return f"{run}/{newest}"
