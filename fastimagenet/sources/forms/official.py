"""ImageNet as image-net.org serves it: a tar of one tar a class, a flat tar of validation images, and the devkit."""

from collections.abc import Iterator

from fastimagenet.errors import UserError
from fastimagenet.sources.base import Source, SourceImage, Survey, survey_stream
from fastimagenet.sources.containers.base import File, Listing
from fastimagenet.sources.containers.tars import members
from fastimagenet.sources.forms import devkit
from fastimagenet.sources.forms.folders import Folders, split_folders
from fastimagenet.sources.imagenet import WNID
from fastimagenet.sources.names import is_image

TARS = {"train": "ILSVRC2012_img_train.tar", "val": "ILSVRC2012_img_val.tar"}


class OfficialTars(Source):
    imagenet = True

    def __init__(self, tars: dict[str, File], kit: devkit.Devkit | None, unpacked: Folders) -> None:
        super().__init__("the official ImageNet tars", kit.classes if kit else None)
        self._tars, self._kit, self._unpacked = tars, kit, unpacked

    def survey(self) -> Survey:
        survey = {split: survey_stream(self._read(split), tar.nbytes) for split, tar in self._tars.items()}
        return dict(sorted((survey | self._unpacked.survey()).items()))

    def images(self) -> Iterator[SourceImage]:
        for split in self._tars:
            yield from self._read(split)
        yield from self._unpacked.images()

    def _read(self, split: str) -> Iterator[SourceImage]:
        for path, nbytes, content, archive in members(self._tars[split], nested=True):
            if not is_image(path[-1]):
                continue
            if split == "val" and self._kit:
                wnid = self._kit.labels.class_of(path[-1])
            elif len(path) < 2 or not WNID.fullmatch(wnid := path[-2]):
                raise UserError(f"{archive} has {path[-1]} outside any class's tar. Download it again.")
            yield SourceImage(split, "/".join([split, *path]), wnid, nbytes, content, archive)


def is_official(file: File) -> bool:
    return file.name in TARS.values()


def find(here: Listing) -> Source | None:
    tars = {split: file for split, name in TARS.items() if (file := here.file(name))}
    if not tars:
        return None
    # People leave the tars beside what they have unpacked.
    unpacked = {split: folder for split, folder in split_folders(here).items() if folder.listing.has_images()}
    if not (tars := {split: file for split, file in tars.items() if split not in unpacked}):
        return None
    kit = devkit.read_beside(here)
    if kit and "val" in unpacked and unpacked["val"].listing.images:
        unpacked["val"] = unpacked["val"]._replace(labels=kit.labels)
    if "val" in tars and not kit:
        raise UserError(
            f"The labels of {tars['val'].location} are in {devkit.NAME}.tar.gz, which is not beside it. "
            "Download that from image-net.org into the same folder."
        )
    source = OfficialTars(tars, kit, Folders("class folders", unpacked))
    source.form += "".join(f" and the folder {folder.prefix}" for folder in unpacked.values())
    return source
