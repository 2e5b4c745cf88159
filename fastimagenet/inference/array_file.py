"""Writing one row for each picture to an .npz file, without holding the rows in memory."""

import json
import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from fastimagenet.errors import UserError
from fastimagenet.utils.files import PARTIAL_SUFFIX


def check_free(path: Path) -> None:
    if path.suffix != ".npz":
        raise UserError(f"{path} would be a NumPy archive of several arrays. End its name with .npz.")
    if os.path.lexists(path):
        raise UserError(f"{path} already exists. Remove it, or choose another name.")
    if not path.parent.is_dir():
        raise UserError(f"There is no folder {path.parent} to write {path.name} in. Create it, or choose another.")


class ArrayFile:
    """Rows wait in files that have no name, since an array's header gives its length. So a kill leaves nothing."""

    def __init__(self, path: Path, key: str, classes: Sequence[str], held: ExitStack) -> None:
        self._path = path.absolute()
        self._key = key
        self._classes = classes
        with self._naming_errors():
            self._rows, self._names = (held.enter_context(tempfile.TemporaryFile(dir=path.parent)) for _ in range(2))  # noqa: SIM115
        self._count = 0
        self._width = 0
        self._longest_name = 1

    def append(self, name: str, row: np.ndarray) -> None:
        if self._count and len(row) != self._width:
            raise UserError(f"The {self._key} of {name} differ in length from the first picture's. Add --no-rect.")
        with self._naming_errors():
            self._rows.write(row.astype("<f4").tobytes())
            self._names.write(json.dumps(name).encode() + b"\n")
        self._count = self._count + 1
        self._width = len(row)
        self._longest_name = max(self._longest_name, len(name))

    def finish(self) -> None:
        partial = self._path.with_name(f"{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
        with self._naming_errors(), open(partial, "xb") as file:
            try:
                self._write(file)
                file.flush()
                os.fsync(file.fileno())
            except BaseException:
                partial.unlink()
                raise
        if os.path.lexists(self._path):
            raise UserError(f"Something else has made {self._path} meanwhile. The {self._key} are in {partial}.")
        partial.rename(self._path)

    def _write(self, file: IO[bytes]) -> None:
        self._rows.seek(0)
        self._names.seek(0)
        text = f"<U{self._longest_name}"
        with zipfile.ZipFile(file, "w") as archive:
            with _array_in(archive, self._key, "<f4", (self._count, self._width)) as array:
                shutil.copyfileobj(self._rows, array)
            with _array_in(archive, "files", text, (self._count,)) as array:
                for line in self._names:
                    array.write(np.array(json.loads(line), text).tobytes())
            with archive.open("classes.npy", "w", force_zip64=True) as array:
                np.save(array, np.array(self._classes))

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"{self._path} cannot be written: {error.strerror}. Choose a folder that you may write to, with room "
                f"for twice the {self._key}."
            ) from None


@contextmanager
def _array_in(archive: zipfile.ZipFile, key: str, dtype: str, shape: tuple[int, ...]) -> Iterator[IO[bytes]]:
    with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
        yield file
