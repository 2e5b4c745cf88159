import itertools

import pytest
from noise_pictures import noise

from benchmarks.forms import write_files, write_tar, write_zip
from fastimagenet.data.store.reader import Store


class Packer:
    """Writes a source of one repeated picture, and packs it."""

    def __init__(self, cli, folder, picture):
        self._cli, self._folder, self.picture, self._count = cli, folder, picture, itertools.count()

    def source(self, names, at="src", distinct=False):
        write = {"tar": write_tar, "gz": write_tar, "zip": write_zip}.get(at.rpartition(".")[2], write_files)
        return write([(name, noise(name, "jpg") if distinct else self.picture) for name in names], self._folder / at)

    def text(self, name, text):
        return write_files([(name, text.encode())], self._folder) / name

    def labels(self, name, text):
        return "--labels", self.text(name, text)

    def classes(self, text):
        return "--classes", self.text("classes.txt", text)

    def __call__(self, src, *options, again=False):
        if not again:
            self.data = self._folder / f"data{next(self._count)}"
        return self._cli("prep", "resize-imagenet", src, self.data, "--sizes", "8", "--workers", "1", *options)

    @property
    def store(self):
        return Store(self.data)

    def packed(self, split):
        """Each image's label by its name."""
        store = self.store
        return {store.name_of(split, n): label for n, label in enumerate(store.labels(split).tolist())}


@pytest.fixture
def packer(cli, shapes, tmp_path):
    return Packer(cli, tmp_path, min(shapes.rglob("*.jpg")).read_bytes())
