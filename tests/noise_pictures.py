"""Class folders of pictures that all differ, and whose bytes no library decides."""

import io
import random

from PIL import Image

from fastimagenet.data.store.reader import Store


def noise(name, suffix="ppm"):
    content = b"P6 16 16 255\n" + random.Random(name).randbytes(768)
    if suffix != "ppm":
        Image.open(io.BytesIO(content)).save(file := io.BytesIO(), Image.registered_extensions()[f".{suffix}"])
        return file.getvalue()
    return content


def write_pictures(folder, numbers, classes="abc", suffix="ppm"):
    """A picture depends only on its class and number."""
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            (folder / name / f"{number}.{suffix}").write_bytes(noise(f"{name}/{number}", suffix))
    return folder


def names_in(store, split):
    """Each image as class/file."""
    store = store if isinstance(store, Store) else Store(store)
    return ["/".join(entry.name.split("/")[-2:]) for entry in store.catalog(split, range(store.split(split).images))]
