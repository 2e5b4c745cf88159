"""Recording a run's code, weights and images when it begins, and holding every later start to that record."""

import json
import logging
import shlex
from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import leaving_out
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError
from fastimagenet.models.lent_weights import remember
from fastimagenet.recipe import Recipe
from fastimagenet.runs.inputs import CONTINUED, Code, Inputs, ReadWeights, short_digest
from fastimagenet.runs.origin import Origin, TrainedOn, is_there, read_origin, weights_named_in, without_seen
from fastimagenet.training.environment import this_process
from fastimagenet.training.resume import Start
from fastimagenet.user_code import is_reference

# torch seeds itself with 64 random bits, and people choose smaller numbers.
_LARGEST_CHOSEN_SEED = 2**48

log = logging.getLogger(__name__)


class Provenance(NamedTuple):
    store: Store  # without the validation images that are left out
    for_weights: dict[str, Any]  # the fields of `Description` that hold the record


def read_origins(start: Start, recipe: Recipe, world: World) -> dict[str, Origin]:
    """Return the weights that the recipe names. Those that a run only starts from may be gone when it resumes."""
    named = weights_named_in(recipe)
    if start.info.continued_from:
        named.pop("pretrained", None)  # the checkpoint takes their place

    def read() -> dict[str, Origin]:
        own = {role: name for role, name in named.items() if world.is_main or role == "teacher"}
        return {role: read_origin(name) for role, name in own.items() if is_there(name)}

    first, *others = world.from_each(read)
    if len({each["teacher"].record.digest for each in (first, *others) if "teacher" in each}) > 1:
        raise UserError(f"The machines have different files as the teacher {recipe.teacher}. Give all the same one.")
    return first | ({CONTINUED: start.continued} if start.continued else {})


def require_same_inputs(start: Start, code: Mapping[str, Code], origins: Mapping[str, Origin]) -> None:
    info = start.info
    if not start.has_work:
        return
    # A start that has no checkpoint to go on from makes the record anew.
    began: dict[str, Any] = next((each for each in reversed(info.starts) if "process" in each), {})
    same_process = began.get("process") == this_process()
    changes = list(info.changes_to(code, {role: each.record for role, each in origins.items()}, same_process))
    # Weights that an unseeded program draws differ each time that it starts, and are no input.
    was_seeded = began.get("torch_seed", _LARGEST_CHOSEN_SEED) < _LARGEST_CHOSEN_SEED
    if was_seeded or (start.finished and same_process):
        recorded = info.code or {}
        redrawn = [name for name in recorded if recorded[name].initial_weights != code[name].initial_weights]
        changes = changes or [f"the initial weights ({name})" for name in redrawn]
    if not changes:
        return
    remedy = "Restore that, or choose another --out"
    if start.newest_checkpoint and not start.finished:
        remedy += (
            f". To go on from there with the change, add:\n  --continue-from {shlex.quote(start.newest_checkpoint)}"
        )
    raise UserError(
        f"{start.folder_name} holds a run whose inputs have changed since it began: {'; '.join(changes)}. {remedy}"
        + "." * ("\n" not in remedy)
    )


def record_inputs(
    start: Start, recipe: Recipe, store: Store, code: dict[str, Code], origins: Mapping[str, Origin]
) -> Provenance:
    """Complete the record in `start.info`, and leave out the validation images that the weights have trained on."""
    info = start.info
    holds_out = bool(recipe.holdout)
    inherited = start.checkpoint.description.trained_on if start.checkpoint and start.has_work else ""
    if not start.has_work:
        scored, info.left_out = without_seen(store, origins.values(), holds_out)
    elif info.left_out:  # the weights that it began with may be gone, and its own know all that they did
        scored = leaving_out(store, TrainedOn.decode(inherited)[0].among_validation(store))
    else:
        scored = store
    if info.left_out:
        log.info(
            "Scoring %s images, and leaving out %s that the weights that this run reads have trained on.",
            *(f"{scored.split('val').images:,}", f"{info.left_out:,}"),
        )
    positions = scored.indices("val", np.arange(scored.split("val").images))
    digest = short_digest(positions.astype("<i8").data)
    if start.has_work and info.scored not in (None, digest):
        raise UserError(
            f"{start.folder_name} holds a run that scores other images than {store.root} would give it. "
            "Use the store that the run began with, or choose another --out."
        )
    info.scored = digest
    if info.code is None or not start.has_work:
        info.code = code
        info.weights = {role: each.record for role, each in origins.items()}
    if start.continued and not start.has_work and not _scores_alike(start.continued.record.inputs, info, recipe):
        log.info("The checkpoint's table may be of other images than this run scores, so the table starts afresh.")
        start.position.rows.clear()
    # The run of an earlier version goes on, whatever can be known of the weights that it began with.
    seen = (each.images_for(store, holds_out) for each in origins.values() if each.trained_on or not start.has_work)
    trained_on = inherited or reduce(or_, seen, TrainedOn.of(store)).encode(store.fingerprint)
    return Provenance(scored, {"trained_on": trained_on, "inputs": json.dumps(info.inputs().model_dump())})


def remember_shared_layers(network: nn.Module, recipe: Recipe, out: str, record: Mapping[str, Any]) -> None:
    """A network function may have given the run layers that the program keeps, and that have now been trained."""
    if is_reference(recipe.arch):
        origin = ReadWeights(name=out, digest=short_digest(record["inputs"]))
        trained = (each for each in network.parameters() if each.requires_grad)
        remember(trained, Origin(origin, TrainedOn.decode(record["trained_on"])[0]))


def _scores_alike(earlier: Inputs | None, now: Inputs, recipe: Recipe) -> bool:
    if earlier is None or earlier.data_fingerprint != now.data_fingerprint:
        return False
    if earlier.scored:
        return earlier.scored == now.scored
    return not now.left_out and (not recipe.holdout or earlier.holdout_by == now.holdout_by)
