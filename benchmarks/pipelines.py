"""The contenders of the loader benchmark: each an endless stream of batches, randomly cropped and flipped.

They are uint8, or fp32 with `normalise`.

This file also runs alone, as a process that times one of them whenever it reads a line. Imports are local because
the peers have their own environment.
"""

import itertools
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BATCH = 128
# More than any contender keeps ready, so that nothing made during a pause is counted.
WARM_UP_BATCHES = 6
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def endless(loader) -> Iterator:
    for _ in itertools.count():
        yield from loader


def ours(data: Path, source: int, size: int, workers: int, batch: int = BATCH, normalise: bool = False) -> Iterator:
    from fastimagenet import Loader

    return endless(Loader(data, size=size, source=source, batch=batch, workers=workers, normalize=normalise))


def ours_on_simulated_cores(data: Path, seconds_an_image: float, **settings) -> Iterator:
    """All of our Python, with the GIL-free kernel replaced by a sleep as long, so threads need no cores."""
    from fastimagenet.data.loader import renderer

    render = renderer.render_crops

    def sleep_instead(content, records, layout, crops, affine, out):
        time.sleep(len(records) * seconds_an_image)
        return render(content, records[:0], layout, crops, affine, out)

    renderer.render_crops = sleep_instead
    return ours(data, **settings)


def bare_decoding(data: Path, source: int, size: int, workers: int) -> Iterator:
    """The floor: libjpeg-turbo decoding each crop's region, with no resize, flip or batch."""
    import numba
    import numpy as np

    from fastimagenet.data.loader.plans import TrainingPlanner
    from fastimagenet.data.loader.stored import StoredImages
    from fastimagenet.data.pixels.jpeg import SLACK_BYTES, decode_region
    from fastimagenet.data.store.reader import Store

    @numba.njit(nogil=True)
    def decode(content, records, regions):
        for i in range(len(records)):
            (top, left, rows, columns), record = regions[i], records[i]
            jpeg = content[np.intp(record["offset"]) :][: record["length"] + SLACK_BYTES]
            height, width = np.intp(record["height"]), np.intp(record["width"])
            decode_region(jpeg, height, width, top, top + rows, left, left + columns)

    planner = TrainingPlanner(StoredImages(Store(data), "train", source), size, 0.08, seed=0)
    plans = (planner.plan(0, start, BATCH) for start in itertools.count(0, BATCH))
    pool = ThreadPoolExecutor(workers)
    jobs = (pool.submit(decode, plan.images.column.data, plan.records, plan.regions()) for plan in plans)
    pending = list(itertools.islice(jobs, 4))
    for job in jobs:
        yield pending.pop(0).result()
        pending.append(job)


def torchvision_folder(data: Path, source: int, size: int, workers: int, normalise: bool) -> Iterator:
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)] if normalise else [transforms.PILToTensor()]
    folder = datasets.ImageFolder(data, transforms.Compose(steps))
    return endless(DataLoader(folder, BATCH, True, num_workers=workers, drop_last=True, persistent_workers=True))


def dali(data: Path, source: int, size: int, workers: int, normalise: bool) -> Iterator:
    """The CPU pipeline of DALI's ResNet-50 example: the decoder is given the crop, and decodes only that."""
    from nvidia.dali import Pipeline, fn, types

    pipeline = Pipeline(BATCH, workers, device_id=None, seed=0)
    with pipeline:
        jpegs, labels = fn.readers.file(file_root=str(data), random_shuffle=True)
        images = fn.decoders.image_random_crop(jpegs, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3])
        images = fn.resize(images, size=[size, size], interp_type=types.INTERP_TRIANGULAR)
        if normalise:
            mean, std = ([255 * value for value in each] for each in (MEAN, STD))
            images = fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip())
        else:
            images = fn.flip(images, horizontal=fn.random.coin_flip())
        pipeline.set_outputs(images, labels)
    while True:
        yield pipeline.run()


def ffcv(data: Path, source: int, size: int, workers: int, normalise: bool) -> Iterator:
    """As in ffcv-imagenet, with the file in the page cache."""
    import numpy as np
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

    image = [RandomResizedCropRGBImageDecoder((size, size)), RandomHorizontalFlip()]
    image += [NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32)] * normalise
    pipelines = {"image": [*image, ToTensor(), ToTorchImage()], "label": [IntDecoder(), ToTensor()]}
    return endless(Loader(str(data), BATCH, workers, os_cache=True, order=OrderOption.RANDOM, pipelines=pipelines))


def turboloader(data: Path, source: int, size: int, workers: int, normalise: bool, raw: bool = False) -> Iterator:
    """As its README trains from a tar of JPEGs, or from its own file of raw squares. It has no uint8 output."""
    import turboloader

    options = {"antialias": True}
    if raw:
        turboloader.preprocess_to_tbl(str(data), data := data.with_suffix(".tbl"), source, num_workers=workers)
        options = {"channels_last": True}
    training = {"shuffle": True, "train_aug": True, "drop_last": True, "transform": turboloader.ImageNetNormalize()}
    loader = turboloader.DataLoader(
        str(data), BATCH, workers, image_size=size, output_format="pytorch", **training, **options
    )
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        yield from loader


def images_per_second(batches: Iterator, seconds: float, batch: int = BATCH) -> float:
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    started, count = time.perf_counter(), 0
    # Workers that make whole batches finish them in bursts, so stop only after an even number.
    while (elapsed := time.perf_counter() - started) < seconds or count % 2:
        next(batches)
        count += 1
    return count * batch / elapsed


def serve(name: str, arguments: dict) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # peers print as they please
    batches = globals()[name](Path(arguments.pop("data")), **arguments)
    for line in sys.stdin:
        batch = arguments.get("batch", BATCH)
        rate = images_per_second(batches, float(line), batch)
        # Read-ahead must end before the next contender's turn.
        time.sleep(WARM_UP_BATCHES * batch / rate)
        print(rate, file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
