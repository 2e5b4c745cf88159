"""Taking over another run's checkpoint, and saying what changes there."""

import logging
from collections.abc import Collection, Iterator, Sequence

from fastimagenet.errors import some_of
from fastimagenet.recipe import Epoch, parse_recipe, plan_epochs
from fastimagenet.recipe.continuing import train_alike
from fastimagenet.runs.inputs import CONTINUED, Inputs
from fastimagenet.training.checkpoint import SavedRun
from fastimagenet.training.step.step import Step

# A rate that grows by more than this at once may undo much of the training.
_JUMP = 2

log = logging.getLogger(__name__)


def take_over(saved: SavedRun, step: Step, epochs: Sequence[Epoch], images: int) -> None:
    """Load the checkpoint that a run begins at. `epochs` are the run's own, on that many `images`."""
    assert saved.checkpoint
    tensors = saved.checkpoint.tensors
    parent = saved.info.weights[CONTINUED]
    done, steps_done = parent.place or (saved.position.epoch, 0)
    log.info("Continuing from %s, after %d of this run's %d epochs.", parent.name, done, len(epochs))
    if steps_done:
        log.info("The checkpoint is from within epoch %d, which begins again.", done)
    is_same_past = False
    if theirs := parent.inputs:
        recipe = parse_recipe(theirs.recipe)
        before = plan_epochs(recipe, images)
        if changes := [*recipe.differences(step.recipe), *_other_inputs(theirs, saved.info)]:
            log.info("What changes: %s.", some_of(changes, 20))
        last_rate = (
            before[done].rate(steps_done - 1) if steps_done else before[done - 1].rate(before[done - 1].steps - 1)
        )
        _announce_rate(last_rate, epochs[done:])
        is_same_past = train_alike(before[:done], epochs[:done])
        if not is_same_past:
            log.info("This recipe differs before the checkpoint, so running it from the start gives another result.")
    else:
        log.info("The checkpoint does not say its recipe. The learning rate goes on at %.3g.", epochs[done].rate(0))
    for change in _state_changes(tensors.keys(), step.state().keys()):
        log.info("%s", change)
    if not is_same_past or steps_done:  # the loss scale's trouble may be why the run is continued
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("scale.")}
    step.load_state(tensors)


def _other_inputs(theirs: Inputs, ours: Inputs) -> Iterator[str]:
    if theirs.seed != ours.seed:
        yield f"the seed was {theirs.seed}, now {ours.seed}"
    if theirs.data_fingerprint != ours.data_fingerprint:
        yield "the data set"
    yield from theirs.changes_to(
        ours.code or {}, {role: ours.weights[role] for role in ours.weights.keys() - {CONTINUED}}
    )


def _announce_rate(last: float, remaining: Sequence[Epoch]) -> None:
    first = remaining[0].rate(0)
    final = remaining[-1].rate(remaining[-1].steps - 1)
    if first > _JUMP * last:
        log.warning(
            "The learning rate jumps from %.3g to %.3g, so the accuracy may fall at first. It ends at %.3g.",
            *(round(rate, 12) for rate in (last, first, final)),
        )
    else:
        log.info("The learning rate was %.3g, goes on at %.3g, and ends at %.3g.", last, first, round(final, 12))


def _state_changes(saved: Collection[str], live: Collection[str]) -> Iterator[str]:
    """Optimizers of one family, such as SGD and LARS, have the same names for their state."""
    needed = {name for name in live if name.startswith("optimizer.")}
    if missing := needed.difference(saved):
        yield f"{'The' if missing == needed else 'Part of the'} optimizer's state starts afresh."
    had_average, has_average = (any(name.startswith("ema.") for name in names) for names in (saved, live))
    if has_average and not had_average:
        yield "The average of the weights starts from the checkpoint's weights."
    if had_average and not has_average:
        yield "Training goes on from the trained weights, and not from their average, which was validated."
