"""What tells two runs of one recipe apart, besides their seeds. It reads the record in run.json as plain JSON."""

import tomllib
from typing import Any

from fastimagenet.checksums import checksum_of
from fastimagenet.reports.recipe_keys import Keys, all_keys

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
