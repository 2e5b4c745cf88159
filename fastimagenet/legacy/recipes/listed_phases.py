"""The schedule of the later scripts: --phases, where entries with 'bs' set the images and those with 'lr' the rate."""

from dataclasses import replace

from fastimagenet.legacy.recipes.entries import Entry, read_entries
from fastimagenet.legacy.recipes.timeline import Rate, Stage, Timeline
from fastimagenet.schedule.load import RecipeError
from fastimagenet.schedule.recipe import StoredSize

_IMAGE_KEYS = {"sz", "trndir", "valdir", "min_scale", "rect_val", "use_ar", "keep_dl"}


def listed_phases(text: str, notes: list[str]) -> Timeline:
    entries = read_entries(text)
    for place, entry in entries.items():
        _check(entry, place)
    with_rate = {place: entry for place, entry in entries.items() if entry.lr}
    if not any(entry.ep[0] == 0 for entry in with_rate.values()):
        raise RecipeError("--phases gives epoch 0 no rate. Add an entry such as {'ep':(0,5),'lr':(1.0,2.0)}.")
    epochs = max(entry.ep[-1] for entry in with_rate.values())
    if not epochs:
        raise RecipeError("--phases does not say when the run ends. Give the last rate a range, such as 'ep':(0,35).")
    notes += [
        f"{place} has no effect: the run ends after {epochs} epochs, the greatest 'ep' of an entry with 'lr'."
        for place, entry in entries.items()
        if entry.ep[0] >= epochs
    ]
    with_batch = {place: entry for place, entry in entries.items() if entry.bs and entry.ep[0] < epochs}
    return Timeline(epochs, _stages(with_batch, notes), _rates(with_rate, epochs, notes))


def _check(entry: Entry, place: str) -> None:
    if len(entry.ep) == 2 and entry.ep[0] >= entry.ep[1]:
        raise RecipeError(f"{place}: 'ep' {entry.ep} holds no epoch. Write (first, end), with the end above the first.")
    if len(entry.lr) == 2 and len(entry.ep) != 2:
        raise RecipeError(f"{place}: a ramp needs an end. Write its 'ep' as (first, end).")
    if not entry.bs and (unread := sorted(entry.model_fields_set & _IMAGE_KEYS)):
        raise RecipeError(f"{place}: {unread[0]!r} counts only in an entry with 'bs'. Add 'bs', or remove it.")
    if not entry.bs and not entry.lr:
        raise RecipeError(f"{place} has neither 'bs' nor 'lr'. Add one, or remove the entry.")
    if entry.bs and not entry.sz and not entry.keep_dl:
        raise RecipeError(f"{place} has 'bs' and no 'sz'. Add 'sz', or 'keep_dl':True to change only the batch.")


def _stages(entries: dict[str, Entry], notes: list[str]) -> list[Stage]:
    if not any(entry.ep[0] == 0 and not entry.keep_dl for entry in entries.values()):
        raise RecipeError("--phases gives epoch 0 no images. Add an entry such as {'ep':0,'sz':128,'bs':512}.")
    stages: list[Stage] = []
    for place, entry in sorted(entries.items(), key=lambda named: (named[1].ep[0], named[1].keep_dl)):
        start, given = entry.ep[0], entry.model_fields_set
        if stages and stages[-1].start == start:
            raise RecipeError(f"{place} is one of two entries with 'bs' for epoch {start}. Remove one of them.")
        if len(entry.ep) == 2:
            notes.append(f"{place}: its images start at epoch {start}. The 2018 script skipped 'bs' beside a range.")
        if entry.keep_dl:
            unread = given & _IMAGE_KEYS - {"keep_dl"} - ({"sz"} if entry.sz == stages[-1].size else set())
            if unread:
                notes.append(f"{place}: 'keep_dl' changes only the batch, so {min(unread)!r} has no effect.")
            stages.append(replace(stages[-1], start=start, batch=entry.bs))
        else:
            source, val_source = _stored(entry.trndir), _stored(entry.valdir if "valdir" in given else entry.trndir)
            rect_val = entry.rect_val or entry.use_ar
            stages.append(Stage(start, entry.sz, entry.bs, source, val_source, entry.min_scale, rect_val))
    return stages


def _stored(folder: str) -> StoredSize:
    size = folder.removeprefix("-sz/").rstrip("/")
    return int(size) if size else "full"


def _rates(entries: dict[str, Entry], epochs: int, notes: list[str]) -> list[Rate]:
    """Return the learning rates. Each holds until a later entry begins, whatever its own range says."""
    rates: list[Rate] = []
    until = epochs
    for place, entry in reversed(entries.items()):
        if entry.ep[0] < until:
            rates[:0] = _rates_of(entry, until, place, notes)
            until = entry.ep[0]
        elif entry.ep[0] < epochs:
            notes.append(f"{place}: its 'lr' has no effect, since an entry after it begins at epoch {until}.")
    return rates


def _rates_of(entry: Entry, until: int, place: str, notes: list[str]) -> list[Rate]:
    if len(entry.lr) == 1:
        return [Rate(entry.ep[0], entry.lr[0])]
    (start, end), (first, last) = entry.ep, entry.lr
    ramp = Rate(start, first, (last - first) / (end - start))
    if until > end and first != last:
        remedy = f"Add {{'ep':{end},'lr':{last}}} after it to hold the rate."
        if ramp.at(until) < -1e-13 * first:
            raise RecipeError(f"{place}: no entry follows at epoch {end}, so the ramp would fall below 0. {remedy}")
        notes.append(f"{place}: as in 2018, the ramp runs on past epoch {end}, to {ramp.at(until):g}. {remedy}")
    if "epoch_step" in entry.model_fields_set:  # the scripts never looked at its value
        return [Rate(epoch, ramp.at(epoch)) for epoch in range(start, until)]
    return [ramp]
