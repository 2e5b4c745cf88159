"""What tells runs apart besides their seeds: their recipes' keys, and their inputs."""

import json
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastimagenet.utils.checksums import checksum_of

Keys = dict[str, Any]


def all_keys(written: Mapping[str, Any]) -> Keys:
    """Return a recipe's keys with their defaults. "phase" holds, for each phase key, a list of its values."""
    from fastimagenet.recipe.recipe import FOLLOWS, PHASE_KEYS, TABLE_KEYS, TOP_KEYS, Phase, Recipe, as_plain

    keys = {key: as_plain(Recipe.model_fields[key].default) for key in TOP_KEYS} | dict(written)
    for table in TABLE_KEYS:
        if isinstance(keys[table], dict):
            keys |= {f"{table}.{name}": value for name, value in keys.pop(table).items()}
    carried = {key: field.default for key in PHASE_KEYS if not (field := Phase.model_fields[key]).is_required()}
    phases = []
    for own in keys["phase"]:
        carried |= own
        phases.append(dict(carried))
        if isinstance(carried["size"], list):
            carried["size"] = carried["size"][-1]
        for key, leader in FOLLOWS.items():
            phases[-1].setdefault(key, carried.get(leader, phases[-1][leader]))
    names = dict.fromkeys(name for phase in phases for name in phase)
    return keys | {"phase": {name: [phase.get(name) for phase in phases] for name in names}}


def differing_keys(recipes: Sequence[Keys]) -> list[Keys]:
    """Return, for each of some `all_keys`, the keys whose values are not the same in all."""
    columns = _phase_columns([recipe["phase"] for recipe in recipes])
    for name in dict.fromkeys(name for recipe in recipes for name in recipe if name != "phase"):
        columns[name] = [recipe.get(name) for recipe in recipes]
    columns = {name: values for name, values in columns.items() if _differ(values)}
    return [{name: values[index] for name, values in columns.items()} for index in range(len(recipes))]


def format_value(value: Any) -> str:
    """Return a value as `--set` takes it, or "-" if it is not set."""
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    return "-" if value is None else value if isinstance(value, str) and value else json.dumps(value, default=str)


def _phase_columns(recipes: Sequence[Mapping[str, list[Any]]]) -> dict[str, list[Any]]:
    from fastimagenet.recipe.recipe import FOLLOWS

    totals = [sum(map(int, recipe["epochs"])) for recipe in recipes]
    columns: dict[str, list[Any]] = {"epochs": list(totals), "phases": [len(recipe["epochs"]) for recipe in recipes]}
    for name in dict.fromkeys(name for recipe in recipes for name in recipe):
        lists = [recipe.get(name, [None]) for recipe in recipes]
        if name in FOLLOWS and all(recipe[name] == recipe[FOLLOWS[name]] for recipe in recipes):
            continue
        if name == "epochs":  # stretching a recipe changes every phase, and the total says so
            if len({(total, *each) for total, each in zip(totals, lists, strict=True)}) > len(set(totals)):
                columns["epochs by phase"] = lists
        elif not any(map(_differ, lists)):
            columns[name] = [each[0] for each in lists]
        elif _differ(lists, len):
            columns[f"{name} by phase"] = [each if _differ(each) else each[0] for each in lists]
        else:
            for number, values in enumerate(zip(*lists, strict=True), 1):
                columns[f"phase.{number}.{name}"] = list(values)
    return columns


def _differ(values: Sequence[Any], measure: Callable[[Any], Any] = lambda value: value) -> bool:
    return any(measure(value) != measure(values[0]) for value in values)


SCORED = "scored images"
# The keys of a setting that hold a path, each with its name in the record and that of its digest here.
_PATHS = {
    "pretrained": ("pretrained", "pretrained file"),
    "teacher": ("teacher", "teacher's file"),
    "continued from": ("continue_from", "lineage"),
}


def digests_of(inputs: dict[str, Any]) -> dict[str, str | None]:
    """Return digests of what the recipe only names."""
    if (starts := inputs.get("starts")) and not any("process" in each for each in starts):
        # An earlier version began it. It stays with that version's other seeds, whatever it has recorded since.
        inputs = inputs | {"code": None, "weights": {}}
    weights = dict(inputs.get("weights", {}))
    files = {name: weights.pop(role, None) for role, name in _PATHS.values()}
    parent = files["lineage"]
    scored = ["by content"] * (inputs.get("holdout_by") == "content")
    scored += [inputs["scored"]] if inputs.get("left_out") else []
    return {
        "code": checksum_of([_code_of(inputs), [each["digest"] for each in weights.values()]]),
        "stored pixels": checksum_of(inputs.get("sources")),
        SCORED: checksum_of(scored) if scored else None,
        **{name: file and file["digest"][:8] for name, file in files.items()},
        **({"lineage": _lineage(parent, inputs["seed"])} if parent and parent["inputs"] else {}),
    }


def without_paths(keys: Keys, digests: dict[str, str | None]) -> Keys:
    """Weights are known by their content, wherever they lie."""
    return keys | {key: None for key, (_, name) in _PATHS.items() if digests.get(name)}


def _lineage(parent: dict[str, Any], seed: int) -> str:
    """Runs that go on from the seeds of one setting are seeds of one setting. Branches of one checkpoint are not."""
    theirs = parent["inputs"]
    digests = digests_of(theirs)
    keys = without_paths(
        all_keys(tomllib.loads(theirs["recipe"])) | {"continued from": theirs["continued_from"]}, digests
    )
    branch = [theirs["seed"], seed] if theirs["seed"] != seed else []
    return checksum_of([keys, theirs["data_fingerprint"], digests, parent["place"], branch])


def _code_of(inputs: dict[str, Any]) -> Any:
    """The initial weights of a network are left out, since they come with the seed."""
    if inputs.get("code") is None:
        return next((each["code"] for each in reversed(inputs.get("starts", ())) if "code" in each), {})
    return {name: [code["files"] or code["parts"], code["loaded_weights"]] for name, code in inputs["code"].items()}
