"""Each encoding's size, its PSNR, and how far it moves a pretrained network's answers from those on raw pixels.

Usage: python -m benchmarks.encodings PHOTOGRAPHS [--variants]

PHOTOGRAPHS are unresized ImageNet images in folders named for their wnids, loose or in a tar. It needs timm.
"""

import argparse
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo

from benchmarks.block_variants import VARIANTS
from fastimagenet.data.loader.transfer import Normalisation, Normaliser, transfer_to
from fastimagenet.data.pixels.blocks import unpack_region
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.codecs import BLOCKS_CODEC, DEFAULT_QUALITY, RAW_CODEC, VALIDATION_QUALITY, for_validation
from fastimagenet.data.store.decoding import encode
from fastimagenet.data.store.format import Codec
from fastimagenet.data.store.pack import pack

CROPS = {160: 160, 352: 224}  # by stored size
CODECS = (RAW_CODEC, Codec(quality=DEFAULT_QUALITY), BLOCKS_CODEC, for_validation(Codec(quality=VALIDATION_QUALITY)))
IMAGENET_IMAGES = 1_281_167
NETWORK = "resnet18.a1_in1k"


def round_trip(pixels: np.ndarray, codec: Codec) -> tuple[int, np.ndarray]:
    """Return the stored bytes' number, and the pixels that they give."""
    height, width, _ = pixels.shape
    content = encode(pixels.reshape(height, -1), codec)
    if codec.encoding == "blocks":
        rows = unpack_region(np.frombuffer(content, np.uint8), width, 0, height, 0, width)
        return len(content), rows[:height, : 3 * width].reshape(pixels.shape)
    return len(content), pixels if codec == RAW_CODEC else np.asarray(Image.open(io.BytesIO(content)))


def psnr(exact: np.ndarray, coded: np.ndarray) -> float:
    with np.errstate(divide="ignore"):
        return 10 * np.log10(255**2 / np.mean((exact.astype(float) - coded) ** 2))


def log_probabilities(network: torch.nn.Module, images: list[np.ndarray], side: int) -> torch.Tensor:
    """Score four crops along each image's diagonal, and their mirror images. Resampling them would hide faults."""
    normalise, outputs = Normaliser(Normalisation(), transfer_to("cpu")), []
    for pixels in images:
        corners = np.linspace(0, np.array(pixels.shape[:2]) - side, 4).astype(int)
        crops = np.stack([pixels[top : top + side, left : left + side] for top, left in corners])
        crops = np.concatenate([crops, crops[:, :, ::-1]])
        with torch.inference_mode():
            outputs.append(network(normalise(torch.from_numpy(crops)).permute(0, 3, 1, 2)).log_softmax(1))
    return torch.stack(outputs)


def contenders(images: list[np.ndarray], variants: bool) -> Iterator[tuple[str, int, list[np.ndarray]]]:
    for codec in CODECS:
        sizes, coded = zip(*(round_trip(pixels, codec) for pixels in images), strict=True)
        yield str(codec), sum(sizes), list(coded)
    blocks = sum(-(-len(pixels) // 8) * -(-pixels.shape[1] // 8) for pixels in images)
    for name, (nbytes, code) in VARIANTS.items() if variants else ():
        yield name, nbytes * blocks, [np.rint(code(pixels)).clip(0, 255).astype(np.uint8) for pixels in images]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("--variants", action="store_true", help="add the block codes that were not chosen, at 160")
    arguments = parser.parse_args()
    network, wnids = timm.create_model(NETWORK, pretrained=True).eval(), ImageNetInfo().label_names()
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"train": CROPS, "val": CROPS}
        store = pack(open_source(arguments.photographs), scratch, sizes, classes=wnids, encoding="raw")
        split = max(store.manifest.splits)
        for size, side in CROPS.items():
            column = store.column(split, size)
            images = [column[n].reshape(each["height"], each["width"], 3).copy() for n, each in enumerate(column.index)]
            large = [n for n, pixels in enumerate(images) if min(pixels.shape[:2]) >= side]
            labels, exact = torch.tensor(store.labels(split)[large])[:, None], None
            print(f"\nSize {size}: {len(images)} images, of which {len(large)} are scored by {NETWORK}\n")
            print(
                "| | bits a pixel | ImageNet, GB | PSNR | top-1 | its change | the same answer | KL from raw |\n"
                + "|---" * 8
                + "|"
            )
            for name, nbytes, coded in contenders(images, arguments.variants and size == min(CROPS)):
                scores = log_probabilities(network, [coded[n] for n in large], side)
                exact = scores if exact is None else exact
                right, were_right = (100.0 * (each.argmax(2) == labels) for each in (scores, exact))
                change = (right - were_right).mean(1)
                figures = (
                    f"{8 * nbytes / sum(pixels.size // 3 for pixels in images):.2f}",
                    f"{nbytes / len(images) * IMAGENET_IMAGES / 1e9:.1f}",
                    f"{np.mean([psnr(*pair) for pair in zip(images, coded, strict=True)]):.1f}",
                    f"{right.mean():.1f}",
                    f"{change.mean():+.1f} ± {change.std() / len(change) ** 0.5:.1f}",
                    f"{100 * (scores.argmax(2) == exact.argmax(2)).float().mean():.1f}%",
                    f"{(exact.exp() * (exact - scores)).sum(2).mean():.4f}",
                )
                print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
