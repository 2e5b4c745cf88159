"""The ILSVRC 2012 devkit, packed or not. It numbers the classes in its own order, which is not the labels'."""

import io
from typing import NamedTuple

from fastimagenet.errors import UserError
from fastimagenet.sources.base import Classes
from fastimagenet.sources.containers.base import Content, Listing, read_content
from fastimagenet.sources.containers.tars import members
from fastimagenet.sources.imagenet import IMAGES, validation_name
from fastimagenet.sources.label_lists import LabelList
from fastimagenet.sources.names import is_tar

NAME = "ILSVRC2012_devkit_t12"
SYNSETS, GROUND_TRUTH = "meta.mat", "ILSVRC2012_validation_ground_truth.txt"


class Devkit(NamedTuple):
    classes: Classes
    labels: LabelList  # of the validation images


def is_devkit(name: str) -> bool:
    return name.startswith(NAME)


def read_beside(here: Listing) -> Devkit | None:
    for file in here.files:
        if is_devkit(file.name) and is_tar(file.name):
            return _parse(file.location, {member.path[-1]: member.content for member in members(file)})
    if data := here.below(NAME, "data"):
        return _parse(data.location, {file.name: file for file in data.files})
    return None


def _parse(location: str, files: dict[str, Content]) -> Devkit:
    from scipy.io import loadmat

    try:
        synsets = loadmat(io.BytesIO(read_content(files[SYNSETS])), squeeze_me=True)["synsets"]
        leaves = synsets[synsets["num_children"] == 0]
        wnid_of = {int(each["ILSVRC2012_ID"]): str(each["WNID"]) for each in leaves}
        wnids = [wnid_of[int(word)] for word in read_content(files[GROUND_TRUTH]).split()]
        if len(wnids) != IMAGES["val"]:
            raise ValueError(f"{len(wnids):,} labels")
    except Exception as error:  # scipy raises many types for damaged files
        raise UserError(
            f"{location} lacks a sound data/{SYNSETS} or data/{GROUND_TRUTH} ({error}). Download the devkit again."
        ) from None
    titles = {str(each["WNID"]): str(each["words"]) for each in leaves}
    rows = ((validation_name(number), wnid) for number, wnid in enumerate(wnids, 1))
    return Devkit(Classes(names=sorted(titles), titles=titles), LabelList(location, rows))
