"""Whether a run has finished. This needs no torch, and is quick to import."""

import json
from pathlib import Path

WEIGHTS_NAME = "model.safetensors"
_MAX_HEADER_BYTES = 100_000_000  # the format's limit


def has_final_weights(folder: Path) -> bool:
    """An empty or cut-off file, as an interrupted copy leaves, does not count. Loading it checks the rest."""
    return whole_metadata(folder / WEIGHTS_NAME) is not None


def whole_metadata(path: Path) -> dict[str, str] | None:
    """Return the metadata of a safetensors file, or None if there is no such file of the right length."""
    try:
        # Read by hand, since safetensors imports NumPy to open a file.
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(length if length <= _MAX_HEADER_BYTES else 0))
            metadata = dict(tensors.pop("__metadata__", None) or {})
            end = max((each["data_offsets"][1] for each in tensors.values()), default=0)
            return metadata if file.seek(0, 2) == 8 + length + end else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
