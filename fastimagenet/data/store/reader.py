"""Opening a store. Images are memory-mapped, so all processes on a machine share one copy of them."""

import ctypes
import hashlib
import json
import mmap
import os
import shlex
import signal
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from isal import isal_zlib

from fastimagenet.data.store.class_sets import ClassSets
from fastimagenet.data.store.format import (
    CATALOG,
    COPY_OR_PACK_AGAIN,
    INDEX_RECORD,
    JOURNAL_NAME,
    LABEL,
    LABELS_NAME,
    MANIFEST_NAME,
    CatalogEntry,
    Encoding,
    Manifest,
    Size,
    SplitInfo,
    column_paths,
    read_document,
    size_rank,
    sorted_sizes,
)
from fastimagenet.errors import UserError, some_of

# Linux's values, which x86-64 and AArch64 share.
_SA_SIGINFO = 4
_MAP_FIXED = 0x10
_SI_ADDR_OFFSET = 16

_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]


@dataclass(frozen=True, eq=False)
class Column:
    """One size of one split (or its catalog): item `i` lies in `data` where `index[i]` says."""

    path: Path
    file: "MappedFile"
    data: np.ndarray
    index: np.ndarray
    encoding: Encoding | None  # the catalog has none

    def __len__(self) -> int:
        return len(self.index)

    @property
    def nbytes(self) -> int:
        """The size of its items together. A subset's `data` holds other items too."""
        return int(self.index["length"].sum())

    def __getitem__(self, position: int) -> np.ndarray:
        record = self.index[position]
        return self.data[record["offset"] : record["offset"] + record["length"]]


class Store:
    def __init__(self, root: str | Path, manifest: Manifest | None = None) -> None:
        """With a `manifest`, the files may be elsewhere, and `root` only names the store in messages."""
        self.root = Path(root)
        self._shown_as = str(root)
        if manifest is None and self.root.is_dir():
            manifest = read_document(self.root / MANIFEST_NAME, Manifest)
        if manifest is None:
            raise UserError(self._why_not_a_store())
        self.manifest = manifest
        self.classes = manifest.classes

    def __fspath__(self) -> str:
        """Lets what `pack` returns stand for its folder."""
        return str(self.root)

    @property
    def sizes(self) -> list[Size]:
        return sorted_sizes(size for split in self.manifest.splits.values() for size in split.sizes)

    @property
    def multi_label(self) -> bool:
        """Whether an image may have any number of classes. `class_sets` then gives them, and `labels` refuses."""
        return self.manifest.reading.multi_label

    @property
    def fingerprint(self) -> str:
        """A digest of the images and labels, which does not depend on the stored sizes."""
        splits = {name: split.fingerprint for name, split in self.manifest.splits.items()}
        return hashlib.sha256(json.dumps([self.manifest.classes, splits], sort_keys=True).encode()).hexdigest()[:32]

    def split(self, name: str) -> SplitInfo:
        if name not in self.manifest.splits:
            holding_out = ", or pack into a new folder with --val-fraction 0.1 (val_fraction=0.1 in Python)"
            raise UserError(
                f"{self._shown_as} has no {name!r} split, only {some_of(map(repr, self.manifest.splits))}. "
                f"Use a store packed from a source that has one{holding_out if name == 'val' else ''}."
            )
        return self.manifest.splits[name]

    def size_at_least(self, split: str, wanted: Size, prep_options: str | None = None) -> Size:
        """Return the smallest stored size at or above `wanted`. If there is none, the error advises `prep_options`."""
        sizes = self.split(split).sizes
        for size in sizes:
            if size_rank(size) >= size_rank(wanted):
                return size
        raise UserError(
            f"{self._shown_as} has no {split} images of size {wanted}{'' if wanted == 'full' else ' or above'}, "
            f"only {some_of(sizes, 10)}. Add them with:\n  {self.prep_command(prep_options or _adding(split, wanted))}"
        )

    def prep_command(self, options: str) -> str:
        arguments = [self.manifest.source, str(self.root), *self.manifest.reading.label_options()]
        return f"fastimagenet prep resize-imagenet {shlex.join(arguments)} {options}"

    def column(self, split: str, size: Size | str) -> Column:
        info = self.split(split).columns[str(size)]
        data_path, index_path = column_paths(self.root / split, str(size))
        self._check_size(data_path, info.data_bytes, split, size)
        index = self._read(index_path, self.split(split).images * INDEX_RECORD.itemsize, split, size, info.index_crc)
        file = MappedFile.open(data_path)
        encoding = info.codec.encoding if info.codec else None
        return Column(data_path, file, file.as_array(), index.view(INDEX_RECORD), encoding)

    def labels(self, split: str) -> np.ndarray:
        """Return each image's one label."""
        if self.multi_label:
            raise UserError(
                f"{self._shown_as} is a multi-label store, and this needs one label for each image. "
                "Use a store that was packed without --multi-label."
            )
        return self._read_labels(split, self.split(split).images * LABEL.itemsize)

    def class_sets(self, split: str) -> ClassSets:
        """Return each image's labels, in a store of either kind."""
        images = self.split(split).images
        if not self.multi_label:
            return ClassSets(np.ones(images, LABEL), self.labels(split), len(self.classes))
        numbers = self._read_labels(split, None)
        return ClassSets(numbers[:images], numbers[images:], len(self.classes))

    def catalog(self, split: str, positions: Iterable[int]) -> Iterator[CatalogEntry]:
        """Say where the images at `positions` came from."""
        column = self.column(split, CATALOG)
        for position in positions:
            yield CatalogEntry.decode(column[position].tobytes(), column.index["crc"][position], column.path)

    def name_of(self, split: str, position: int) -> str:
        return next(self.catalog(split, [position])).name

    def describe(self, split: str, position: int) -> str:
        """Name an image in a message about damage, which may have reached the catalog too."""
        try:
            return self.name_of(split, position)
        except UserError:
            return f"image {position:,}"

    def check_class_order(self, split: str) -> None:
        """Compare the class list with the catalog, since a manifest that was edited by hand has no checksum."""
        examples = np.full(len(self.classes), -1)
        label_of = {name: label for label, name in enumerate(self.classes)}
        sets = self.class_sets(split)
        if sets.labels.max(initial=0) >= len(self.classes):
            raise self._wrong_classes(f"it lists {len(self.classes)} classes, and there are images of more")
        images = sets.images()
        order = np.argsort(-sets.lengths[images], kind="stable")  # an image of fewer classes tells more
        examples[sets.labels[order]] = images[order]
        examples = examples[examples >= 0]
        for position, entry in zip(examples, self.catalog(split, examples), strict=True):
            for name in entry.class_names:
                # A number in the source may be a label and not a name, and a class may have been renamed on purpose.
                if not name.isdecimal() and name in label_of and label_of[name] not in sets[position]:
                    called = some_of(repr(self.classes[label]) for label in sets[position])
                    raise self._wrong_classes(f"it calls {entry.name} {called}, not {name!r}")

    def indices(self, split: str, positions: np.ndarray) -> np.ndarray:
        """Return where the images at `positions` lie in the whole split. Only a subset's lie elsewhere."""
        return positions

    def repair_advice(self, split: str, size: Size | str) -> str:
        if size == CATALOG:
            return COPY_OR_PACK_AGAIN
        command = self.prep_command(_adding(split, size))
        return f"Copy the store again, or delete that file and rebuild it with:\n  {command}"

    def _wrong_classes(self, how: str) -> UserError:
        return UserError(f"The class list in {self.root / MANIFEST_NAME} is damaged: {how}. {COPY_OR_PACK_AGAIN}")

    def _read_labels(self, split: str, nbytes: int | None) -> np.ndarray:
        path = self.root / split / LABELS_NAME
        return self._read(path, nbytes, split, CATALOG, self.split(split).labels_crc).view(LABEL)

    def _read(self, path: Path, nbytes: int | None, split: str, size: Size | str, crc: int) -> np.ndarray:
        """A copy, unlike a mapping, stays as it was checked."""
        self._check_size(path, nbytes, split, size)
        if isal_zlib.crc32(content := path.read_bytes()) != crc:
            raise UserError(f"{path} is damaged: its checksum is wrong. {self.repair_advice(split, size)}")
        return np.frombuffer(content, np.uint8)

    def _check_size(self, path: Path, nbytes: int | None, split: str, size: Size | str) -> None:
        if not path.exists():
            problem = "is missing"
        elif nbytes is not None and (found := path.stat().st_size) != nbytes:
            problem = f"is {'truncated' if found < nbytes else 'too long'}: it has {found:,} bytes, not {nbytes:,}"
        else:
            return
        raise UserError(f"{path} {problem}. {self.repair_advice(split, size)}")

    def _why_not_a_store(self) -> str:
        if (self.root / JOURNAL_NAME).exists():
            return f"{self.root} is a half-made store. Run the same prep command again to finish it."
        problem = "is not a packed store" if self.root.exists() else "does not exist"
        return f"{self.root} {problem}. Make a store with `fastimagenet prep resize-imagenet SRC DATA`, and give DATA."


def _adding(split: str, size: Size | str) -> str:
    return f"--val-sizes {size}" if split == "val" else f"--sizes {size}"


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class MappedFile(mmap.mmap):
    """A mapping that survives its file being cut short. Arrays made from it keep it alive.

    Reading a page that the file no longer has raises SIGBUS, which would end the process without a word. The handler
    below puts zeros in the file's place instead, so that the read ends, and the reader then asks `is_whole`.
    """

    lost = False  # whether a read failed, so that it now holds zeros
    address: int
    _descriptor: int

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        _handle_bus_errors()
        with path.open("rb") as file:
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped._descriptor = os.dup(file.fileno())  # the name may come to mean another file
        weakref.finalize(mapped, os.close, mapped._descriptor)
        mapped.address = mapped.as_array().ctypes.data
        _open_files[mapped.address] = mapped
        return mapped

    def as_array(self) -> np.ndarray:
        return np.frombuffer(self, np.uint8)

    def is_whole(self) -> bool:
        return not self.lost and self.size() >= len(self)

    def last_written(self) -> int:
        return os.fstat(self._descriptor).st_mtime_ns


_open_files: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()
_earlier_action = _SignalAction()


@_Handler
def _on_bus_error(number: int, info: int, _context: int) -> None:
    address = ctypes.c_size_t.from_address(info + _SI_ADDR_OFFSET).value
    for reference in _open_files.valuerefs():
        if (file := reference()) is not None and 0 <= address - file.address < len(file):
            file.lost = True
            _libc.mmap(file.address, len(file), mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED, -1, 0)
            return
    # It is not a store's, and gets what it would have got without this handler.
    _libc.sigaction(number, ctypes.byref(_earlier_action), None)
    signal.raise_signal(number)


@cache
def _handle_bus_errors() -> None:
    """Python's `signal` would run a handler only later, and so the failing read would be repeated for ever."""
    action = _SignalAction(handler=_on_bus_error, flags=_SA_SIGINFO)
    _libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(_earlier_action))
