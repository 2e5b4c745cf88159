"""From nothing to a packed Imagenette: ten classes of ImageNet, chosen by Jeremy Howard of fast.ai.

Usage: python prep/imagenette.py DOWNLOADS DATA [--size full|320px|160px] [options of prep resize-imagenet]
"""

import argparse
import http.client
import sys
from pathlib import Path

from torchvision.datasets import Imagenette
from torchvision.datasets.utils import download_url

import fastimagenet
from fastimagenet.cli.output import reporting_failures
from fastimagenet.cli.prep import info, parse_pack_options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("downloads", type=Path, help="where the archive is kept")
    parser.add_argument("data", help="the store to make")
    parser.add_argument("--size", choices=list(Imagenette._ARCHIVES), default="320px", help="which archive")
    arguments, prep_options = parser.parse_known_args()
    options = parse_pack_options(prep_options)
    # torchvision knows the address and the checksum. Its Imagenette class would also unpack, which prep does not need.
    url, md5 = Imagenette._ARCHIVES[arguments.size]
    archive, classes = arguments.downloads / url.rpartition("/")[2], arguments.downloads / "imagenette-classes.txt"
    try:
        download_url(url, arguments.downloads, archive.name, md5)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        sys.exit(f"Error: Cannot download {url}: {error} Run this again, or put that file in {arguments.downloads}.")
    classes.write_text("".join(f"{wnid} {words[0]}\n" for wnid, words in sorted(Imagenette._WNID_TO_CLASS.items())))
    options["classes"] = options["classes"] or classes
    info(fastimagenet.pack(archive, arguments.data, **options).root)


if __name__ == "__main__":
    with reporting_failures(owns_process=False):
        main()
