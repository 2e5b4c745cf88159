"""The record in run.json of the user's code, and saying so when a start has other code than the one before."""

import hashlib
import logging
from typing import Any

from torch import nn

from fastimagenet import user_code
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError, some_of
from fastimagenet.schedule import Recipe
from fastimagenet.training.step.host_state import HostState

# For each reference, a digest of its "files" if it was named, or of its "source" and "settings" if it was an object.
CodeRecord = dict[str, dict[str, str]]

log = logging.getLogger(__name__)


def describe_code(recipe: Recipe, world: World) -> CodeRecord:
    """Return the first rank's record. Call this before the code has run, since that may change an object's values."""
    record, *others = world.from_each(lambda: {name: _describe(key, name) for key, name in recipe.user_code()})
    # An object's settings may differ among the ranks, as a device's number does.
    if differing := {name for other in others for name in _differences(record, other, ("files", "source"))}:
        raise UserError(f"The ranks have different code for {some_of(sorted(differing))}. Give all the same files.")
    return record


def warn_of_changes(record: CodeRecord, starts: list[dict[str, Any]], finished: bool) -> None:
    if changed := _differences(record, starts[-1].get("code", {}) if starts else {}, ("files", "source", "settings")):
        log.warning(
            "The code or the settings of %s have changed since the run last started. %s",
            some_of(changed),
            "Its result is from the old code, so give the new code another run folder."
            if finished
            else "Going on with the new code.",
        )


def _differences(one: CodeRecord, other: CodeRecord, kinds: tuple[str, ...]) -> list[str]:
    """Code that was named once, and handed over as an object the other time, has no digests to compare."""
    return [
        name
        for name, digests in one.items()
        if any(digests[kind] != other.get(name, {}).get(kind, digests[kind]) for kind in digests.keys() & kinds)
    ]


def _describe(key: str, reference: str) -> dict[str, str]:
    digest = user_code.digest(key, reference)
    if user_code.is_supplied(key, reference):
        code = user_code.load(key, reference)
        layers = [type(each).__name__ for each in code.modules()] if isinstance(code, nn.Module) else []
        settings = repr([layers, HostState(code=code).settings()])
        return {"source": digest, "settings": hashlib.sha256(settings.encode()).hexdigest()[:16]}
    running = user_code.digest_when_imported(key, reference) or digest
    if running != digest:
        log.warning(
            "The files of %s were edited after Python imported them, so the old code runs. Restart Python to use the "
            "new code.",
            reference,
        )
    return {"files": running}
