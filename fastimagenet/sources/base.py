"""What prep needs from any form of image set."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True, slots=True)
class SourceImage:
    split: str  # "train" or "val"
    name: str  # within the source
    class_name: str
    nbytes: int
    content: Path | bytes  # a path leaves the reading to a worker, and to none if the image is already packed

    def read(self) -> bytes:
        return self.content.read_bytes() if isinstance(self.content, Path) else self.content


@dataclass(frozen=True)
class Survey:
    """What a source holds, learnt without decoding it."""

    counts: dict[str, dict[str, int]]  # images by split, then class
    samples: dict[str, list[SourceImage]]  # a few from all over each split, for estimating the store's size

    def images(self, split: str) -> int:
        return sum(self.counts[split].values())


class Source(Protocol):
    location: str
    form: str  # in words, for the user

    def survey(self) -> Survey: ...

    def images(self) -> Iterator[SourceImage]:
        """Every image, in the same order on every call: a killed prep relies on that to continue."""
        ...
