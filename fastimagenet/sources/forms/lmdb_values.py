"""Decoding an LMDB's values, pickled or in msgpack, without running anything that they name."""

import io
import pickle
from typing import Any

import numpy as np

from fastimagenet.extras import require

_PICKLE_START = b"\x80"
_NUMPY_TYPES = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}


class UndecodableError(Exception):
    pass


class _Type:
    """Stands in for numpy.dtype."""

    def __init__(self, code: str, *_: object) -> None:
        if code not in _NUMPY_TYPES:
            raise UndecodableError(f"it holds a numpy array of {code}")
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
        raise UndecodableError(f"it is a pickle that would run {module}.{name}")


def decode(value: bytes) -> Any:
    if value.startswith(_PICKLE_START):
        try:
            return _DataUnpickler(io.BytesIO(value), encoding="bytes").load()
        except UndecodableError:
            raise
        except Exception as error:  # a damaged pickle raises any type
            raise UndecodableError(f"it is a damaged pickle ({error})") from None
    msgpack = require("msgpack", "lmdb", "an LMDB")
    try:
        return msgpack.unpackb(value, raw=True)  # old writers stored bytes as text
    except (ValueError, msgpack.UnpackException):
        raise UndecodableError("it is neither pickle nor msgpack, so most likely from pyarrow.serialize") from None


def decode_record(value: bytes) -> tuple[bytes, int]:
    record = decode(value)
    if isinstance(record, list | tuple) and len(record) == 2:
        image, label = map(_plain, record)
        if isinstance(image, bytes) and type(label) is int and label >= 0:
            return image, label
    raise UndecodableError("it is not an encoded image and a label of 0 or more")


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
