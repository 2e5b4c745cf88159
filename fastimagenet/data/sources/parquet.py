"""Opening parquet files, which may be shards of images or a label list."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastimagenet.data.sources.containers import File
from fastimagenet.errors import UserError, require


def is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


@contextmanager
def opened(file: File) -> Iterator[Any]:
    arrow, parquet = (require(module, "parquet", "parquet") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        with file.open() as stream:
            # Buffered reading takes a page at a time; the default takes a whole row group, of any size.
            yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    except (arrow.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise UserError(
            f"{file.location} is cut short or is not parquet ({str(error).strip()}). Download it again "
            "(in a git clone, with `git lfs pull`); finished work is kept."
        ) from None


def image_columns(table: Any) -> list[str]:
    binary = ("binary", "large_binary")
    return [
        field.name
        for field in table.schema_arrow
        if str(field.type) in binary or any(field.type.field(n).name == "bytes" for n in range(field.type.num_fields))
    ]


def label_names(table: Any, column: str) -> list[str] | None:
    """Return the names of Hugging Face's ClassLabel, in a column of those or of lists of them."""
    described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    feature = described.get("info", {}).get("features", {}).get(column, {})
    return (feature[0] if isinstance(feature, list) else feature.get("feature", feature)).get("names")


def as_json_lines(file: File) -> str:
    """Return a table with names for its numbered classes, and without its images or the index that pandas adds."""
    with opened(file) as table:
        left_out = {*image_columns(table), "__index_level_0__"}
        names = {key: label_names(table, key) or [] for key in table.schema_arrow.names if key not in left_out}
        rows = (row for batch in table.iter_batches(columns=[*names], use_threads=False) for row in batch.to_pylist())
        return "\n".join(json.dumps({key: _named(row[key], names[key]) for key in names}, default=str) for row in rows)


def _named(value: object, names: list[str]) -> object:
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    return names[value] if isinstance(value, int) and 0 <= value < len(names) else value
