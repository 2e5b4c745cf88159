"""ImageFolderLMDB: `train.lmdb` and `val.lmdb`, each a file or a folder, of (image bytes, label) records."""

import io
import os
import pickle
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fastimagenet.data.sources import imagenet
from fastimagenet.data.sources.base import (
    SAMPLES_PER_SPLIT,
    Classes,
    Source,
    SourceImage,
    SplitSurvey,
    Survey,
    first_few,
)
from fastimagenet.data.sources.containers import File, Listing, LocalFile
from fastimagenet.data.sources.names import split_mentioned
from fastimagenet.errors import UserError, require

_PICKLE_START = b"\x80"
_NUMPY_TYPES = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}
_CONVERTER = Path(__file__).with_name("lmdb_to_shards.py")
_DATA_FILE = "data.mdb"
# Mapped pages count as the process's memory until the database is closed.
_REOPEN_BYTES = 128 << 20


def find_lmdbs(here: Listing) -> Source | None:
    found: list[tuple[str, File | None]] = [(file.name, file) for file in here.files if file.name.endswith(".lmdb")]
    likely = (each for each in here.folders if "lmdb" in each.name.lower() or split_mentioned(each.name))
    found += [(each.name, each.listing().file(_DATA_FILE)) for each in likely]
    found.append((here.name, here.file(_DATA_FILE)))
    paths: dict[str, str] = {}
    for name, file in found:
        if file is None or (split := split_mentioned(name) or "train") == "test":
            continue
        if not isinstance(file, LocalFile):
            raise UserError(f"An LMDB can only be read from a disk. Copy or unzip {file.location} to one first.")
        path = os.path.dirname(file.location) if file.name == _DATA_FILE else file.location
        if paths.setdefault(split, path) != path:
            raise UserError(f"Both {paths[split]} and {path} look like the {split} split. Keep one.")
    return _Lmdbs(paths) if paths else None


class _Lmdbs(Source):
    def __init__(self, paths: dict[str, str]) -> None:
        super().__init__("ImageFolderLMDB", Classes(numbered=True))
        self._paths = dict(sorted(paths.items()))
        # Records have no names. They are written class by class, so the last has the highest label.
        last = [image for split in paths for image in self._read(split, self._keys(split)[-1:])]
        self.imagenet = any(image.class_name == str(imagenet.CLASSES - 1) for image in last)

    def survey(self) -> Survey:
        survey = {}
        for split in self._paths:
            keys = self._keys(split)
            spread = keys[:: max(len(keys) // SAMPLES_PER_SPLIT, 1)]
            survey[split] = SplitSurvey(len(keys), first_few(list(self._read(split, spread))))
        return survey

    def images(self) -> Iterator[SourceImage]:
        for split in self._paths:
            yield from self._read(split, self._keys(split))

    def _keys(self, split: str) -> list[bytes]:
        with self._opened(split) as records:
            listed = records.get(b"__keys__")
            if listed is None:
                keys = [key for key in records.cursor().iternext(values=False) if not key.startswith(b"__")]
                keys.sort(key=lambda key: (len(key), key))
            elif not isinstance(keys := _decode(listed), list | tuple) or not all(isinstance(k, bytes) for k in keys):
                raise _UndecodableError("its __keys__ is not a list of keys")
        if not keys:
            raise UserError(f"{self._paths[split]} has no records. Give an LMDB that holds images.")
        return list(keys)

    def _read(self, split: str, keys: Sequence[bytes]) -> Iterator[SourceImage]:
        path = self._paths[split]
        done = 0
        while done < len(keys):
            with self._opened(split) as records:
                mapped = 0
                while done < len(keys) and mapped < _REOPEN_BYTES:
                    name = f"{split}/{keys[done].decode(errors='backslashreplace')}"
                    if (value := records.get(keys[done])) is None:
                        raise UserError(f"{path} lists the record {name} but lacks it. Write or copy it again.")
                    content, label = _decode_record(value)
                    done += 1
                    mapped += len(value)
                    yield SourceImage(split, name, str(label), len(content), content, path)

    @contextmanager
    def _opened(self, split: str) -> Iterator[Any]:
        lmdb = require("lmdb", "lmdb", "an LMDB")
        path = self._paths[split]
        is_folder = os.path.isdir(path)
        try:
            with lmdb.open(path, subdir=is_folder, readonly=True, lock=False) as database:
                # Touching a mapped page past the file's end would kill the process.
                needed = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
                if os.path.getsize(os.path.join(path, _DATA_FILE) if is_folder else path) < needed:
                    raise UserError(f"{path} is cut short: it should have {needed:,} bytes. Copy it again.")
                with database.begin() as records:
                    yield records
        except lmdb.Error as error:
            raise UserError(f"{path} is damaged or is not an LMDB ({error}). Copy it again.") from None
        except _UndecodableError as error:
            raise UserError(
                f"Cannot decode a record of {path}: {error}. If you trust its maker (this runs what its records "
                "name), convert it, and give shards/ as SRC:\n"
                "  python3.11 -m venv old && old/bin/pip install lmdb pyarrow==11.0.0 'numpy<2' pillow\n"
                f"  old/bin/python -I {shlex.join([str(_CONVERTER), *self._paths.values()])} shards\n"
                "For a pickle, also install into old/ the package that it names."
            ) from None


class _UndecodableError(Exception):
    pass


def _decode_record(value: bytes) -> tuple[bytes, int]:
    record = _decode(value)
    if isinstance(record, list | tuple) and len(record) == 2:
        image, label = map(_plain, record)
        if isinstance(image, bytes) and type(label) is int and label >= 0:
            return image, label
    raise _UndecodableError("it is not an encoded image and a label of 0 or more")


def _decode(value: bytes) -> Any:
    if value.startswith(_PICKLE_START):
        try:
            return _DataUnpickler(io.BytesIO(value), encoding="bytes").load()
        except _UndecodableError:
            raise
        except Exception as error:  # a damaged pickle raises any type
            raise _UndecodableError(f"it is a damaged pickle ({error})") from None
    msgpack = require("msgpack", "lmdb", "an LMDB")
    try:
        return msgpack.unpackb(value, raw=True)  # old writers stored bytes as text
    except (ValueError, msgpack.UnpackException):
        raise _UndecodableError("it is neither pickle nor msgpack, so most likely from pyarrow.serialize") from None


def _plain(value: Any) -> Any:
    """Unwrap a batch of one, which writers that took their records from a DataLoader stored."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, _Array) and isinstance(values := value.values, np.ndarray):
        if values.size == 1:
            return int(values.item())
        if values.ndim == 1 and values.dtype == np.uint8:
            return values.tobytes()
    return value


class _Type:
    """Stands in for numpy.dtype."""

    def __init__(self, code: str, *_: object) -> None:
        if code not in _NUMPY_TYPES:
            raise _UndecodableError(f"it holds a numpy array of {code}")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code


class _Array:
    """Stands in for numpy.ndarray and for the functions that rebuild one."""

    def __init__(self, *_: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, _, content = state
        self.values = np.frombuffer(content, kind.code).reshape(shape)


def _filled(content: bytes, kind: _Type, shape: tuple[int, ...] = (), *_: object) -> _Array:
    array = _Array()
    array.__setstate__((1, shape, kind, False, content))
    return array


class _DataUnpickler(pickle.Unpickler):
    """A pickle runs code only through what `find_class` gives it, and this gives it nothing but inert stand-ins."""

    def find_class(self, module: str, name: str) -> Any:
        # Made anew each time, since a pickle can set attributes on whatever it is given.
        stand_ins = {
            "dtype": lambda *given: _Type(*given),
            "ndarray": None,
            "_reconstruct": lambda *_: _Array(),
            "_frombuffer": lambda *given: _filled(*given),
            "scalar": lambda kind, content: _filled(content, kind),
        }
        if module.partition(".")[0] == "numpy" and name in stand_ins:
            return stand_ins[name]
        if (module, name) == ("_codecs", "encode"):  # bytes, in protocol 2
            return lambda text, _: text.encode("latin-1")
        raise _UndecodableError(f"it is a pickle that would run {module}.{name}")
