"""From the official downloads to a packed and verified ImageNet.

Usage: python prep/imagenet.py DOWNLOADS DATA [--from URL] [options of prep resize-imagenet]

ImageNet's terms have to be accepted at https://image-net.org/download.php, so no address is built in. Put the two
tars and the devkit in DOWNLOADS, or give --from the address of the folder that serves them. The MD5 of each file is
checked. For Kaggle's or Hugging Face's copy, give it straight to `fastimagenet prep resize-imagenet`.
"""

import argparse
import http.client
import sys
from pathlib import Path

from torchvision.datasets.imagenet import ARCHIVE_META
from torchvision.datasets.utils import check_integrity, download_url

import fastimagenet
from fastimagenet.cli.output import reporting_failures
from fastimagenet.cli.prep import info, parse_pack_options, verify


def fetch(path: Path, md5: str, address: str | None) -> None:
    if path.exists():
        print(f"Checking {path}.", file=sys.stderr)
        if not check_integrity(path, md5):
            sys.exit(f"Error: {path} is cut short or damaged: its MD5 is not {md5}. Delete it and download it again.")
    elif address is None:
        sys.exit(f"Error: {path} is missing. Download it from https://image-net.org/download.php, or give --from URL.")
    else:
        url, partial = f"{address.rstrip('/')}/{path.name}", f"{path.name}.partial"
        try:
            download_url(url, path.parent, partial, md5)
        except (OSError, RuntimeError, ValueError, http.client.HTTPException) as error:
            sys.exit(f"Error: Cannot download {url}: {error} Run this again, or put that file in {path.parent}.")
        path.with_name(partial).replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("downloads", type=Path, help="where the three files are kept")
    parser.add_argument("data", type=Path, help="the store to make")
    parser.add_argument("--from", dest="address", metavar="URL", help="where to get the files that are missing")
    arguments, prep_options = parser.parse_known_args()
    options = parse_pack_options(prep_options)
    for part in ("devkit", "val", "train"):  # smallest first, so that a mistake shows soon
        name, md5 = ARCHIVE_META[part]
        fetch(arguments.downloads / name, md5, arguments.address)
    store = fastimagenet.pack(arguments.downloads, arguments.data, **options)
    info(store.root)
    verify(store.root)


if __name__ == "__main__":
    with reporting_failures(owns_process=False):
        main()
