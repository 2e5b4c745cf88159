"""ImageNet as image-net.org and Kaggle serve it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise

from fastimagenet.data.sources import devkit, folders
from fastimagenet.data.sources.base import Classes, Source, SourceImage, Survey, survey_stream
from fastimagenet.data.sources.class_lists import parse_titles
from fastimagenet.data.sources.containers import File, Listing, members
from fastimagenet.data.sources.folders import Folders, split_folders
from fastimagenet.data.sources.imagenet import IMAGES, WNID
from fastimagenet.data.sources.label_lists import LabelList, read_label_list
from fastimagenet.data.sources.layouts import are_class_tars
from fastimagenet.data.sources.names import composed, is_image, is_tar, split_of_whole, splits_of_folders, tar_stem
from fastimagenet.data.sources.tables import read_text
from fastimagenet.errors import UserError

TARS = {"train": "ILSVRC2012_img_train.tar", "val": "ILSVRC2012_img_val.tar"}


class OfficialTars(Source):
    imagenet = True

    def __init__(self, tars: dict[str, File], kit: devkit.Devkit | None, unpacked: Folders) -> None:
        super().__init__("the official ImageNet tars", kit.classes if kit else None)
        self._tars = tars
        self._kit = kit
        self._unpacked = unpacked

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


SOLUTION = "LOC_val_solution.csv"
MAPPING = "LOC_synset_mapping.txt"


def find_kaggle(here: Listing) -> Source | None:
    # Annotations/ has the same folders, with boxes in place of images.
    images = here.below("ILSVRC", "Data", "CLS-LOC") or here.below("Data", "CLS-LOC")
    if not images and here.file(SOLUTION):
        images = here  # train/ and val/ have been moved up
    if not images or not (splits := split_folders(images)):
        return None
    if "val" in splits and splits["val"].listing.images:
        if not (solution := here.file(SOLUTION)):
            raise UserError(
                f"The validation labels are in Kaggle's {SOLUTION}, which is not in {here.location}. "
                "Give the folder that holds both it and ILSVRC/."
            )
        splits["val"] = splits["val"]._replace(labels=read_label_list(solution))
    source = Folders("Kaggle's ImageNet", splits, classes_beside(here))
    source.imagenet = True
    return source


def classes_beside(here: Listing) -> Classes:
    if not (mapping := here.file(MAPPING)):
        return Classes()
    titles = parse_titles(read_text(mapping), mapping.location)
    return Classes(names=sorted(titles), titles=titles)


_MEMBERS_TO_LOOK_AT = 12


class ClassTars(Source):
    def __init__(
        self, tars: dict[str, list[File]], rest: Source | None = None, labels: LabelList | None = None
    ) -> None:
        """`rest` supplies a split that is kept in another way, and `labels` may only be for that split."""
        form = "a tar for each class" + (f", and {rest.form}" if rest else "")
        super().__init__(form, rest.classes if rest else None)
        self._tars = tars
        self._rest = rest
        self._labels = labels

    def survey(self) -> Survey:
        survey = {
            split: survey_stream(self._read(split), sum(tar.nbytes for tar in tars))
            for split, tars in self._tars.items()
        }
        rest = self._rest.survey() if self._rest else {}
        if twice := survey.keys() & rest.keys():
            raise UserError(f"{self.location} has the {twice.pop()} images in two forms. Keep one.")
        return dict(sorted((survey | rest).items()))

    def images(self) -> Iterator[SourceImage]:
        for split in self._tars:
            yield from self._read(split)
        if self._rest:
            yield from self._rest.images()

    def _read(self, split: str) -> Iterator[SourceImage]:
        for tar in self._tars[split]:
            stem = tar_stem(tar.name)
            name = None
            for path, nbytes, content, archive in members(tar):
                if is_image(path[-1]):
                    if path[:-1] not in ([], [stem]):
                        raise UserError(f"{archive} has folders, and so is not one class. Unpack the tars.")
                    name = f"{split}/{stem}/{path[-1]}"
                    if self._labels and self._labels.row_for(name, split):
                        raise _cannot_be_listed(tar, self._labels)
                    yield SourceImage(split, name, composed(stem), nbytes, content, archive)
            if name is None:
                raise UserError(f"No images in {tar.location}. Download it again, or remove it.")


def find_class_tars(here: Listing, labels: LabelList | None = None) -> Source | None:
    if not labels and (tars := _class_tars(here)):
        return ClassTars({split_of_whole(here.name): tars})
    split_of = splits_of_folders([folder.name for folder in here.folders])
    found = {
        folder.name: tars
        for folder in here.folders
        if split_of.get(folder.name) in ("train", "val") and (tars := _class_tars(folder.listing(), labels))
    }
    by_split = {split_of[name]: tars for name, tars in found.items()}
    if not found or len(by_split) < len(found):
        return None
    unpacked = [TARS[split] for split in by_split]
    others = [each for each in here.folders if each.name not in found]
    rest = Listing(here.name, here.location, others, [file for file in here.files if file.name not in unpacked])
    return ClassTars(by_split, (None if labels else find(rest)) or folders.find(rest, labels), labels)


def _cannot_be_listed(tar: File, labels: LabelList) -> UserError:
    return UserError(
        f"{labels.location} cannot label the images in {tar.location}, since a tar in a split's folder is read as one "
        "class. Unpack the tars; or, if they are named by wnid, give --labels only the rows of the other split."
    )


def _class_tars(here: Listing, labels: LabelList | None = None) -> list[File]:
    tars = [] if here.folders else [file for file in here.files if is_tar(file.name)]
    # Only a wnid is so surely a class that a list may leave its images out.
    if labels and not here.images and (others := [tar for tar in tars if not WNID.fullmatch(tar_stem(tar.name))]):
        raise _cannot_be_listed(others[0], labels)
    if len(tars) < 2 or here.images or not are_class_tars([tar_stem(tar.name) for tar in tars]):
        return []
    paths = [member.path for member in islice(members(tars[0]), _MEMBERS_TO_LOOK_AT)]
    flat = all(path[:-1] in ([], [tar_stem(tars[0].name)]) for path in paths)
    has_labels = any(path[-1].endswith((".cls", ".json")) for path in paths)  # as a WebDataset shard has
    return tars if flat and not has_labels and any(is_image(path[-1]) for path in paths) else []


_TOP_FOLDERS = {("ILSVRC", "Annotations"), ("ILSVRC", "Data"), ("ILSVRC", "ImageSets")}


class KaggleTar(Source):
    imagenet = True

    def __init__(self, tar: File, labels: LabelList, classes: Classes) -> None:
        super().__init__("Kaggle's ImageNet in a tar", classes)
        self._tar = tar
        self._labels = labels

    def survey(self) -> Survey:
        guess = survey_stream(self.images(), self._tar.nbytes)
        if not guess.samples:
            raise UserError(f"{self._tar.location} has no images in Data/CLS-LOC/. Give the tar that holds them.")
        return {
            split: replace(guess, images=min(guess.images * count // sum(IMAGES.values()), count))
            for split, count in IMAGES.items()
        }

    def images(self) -> Iterator[SourceImage]:
        for path, nbytes, content, archive in members(self._tar):
            if not is_image(path[-1]) or "CLS-LOC" not in path:
                continue
            split, *below = path = path[path.index("CLS-LOC") + 1 :]
            if split in IMAGES:
                name = "/".join(path)
                wnid = below[0] if len(below) > 1 else self._labels.class_of(name)
                yield SourceImage(split, name, wnid, nbytes, content, archive)


def find_kaggle_tar(here: Listing, labels: LabelList | None) -> Source | None:
    tar = next((file for file in here.files if is_tar(file.name) and is_kaggles(file)), None)
    if tar is None:
        return None
    if labels is None:
        if not (solution := here.file(SOLUTION)):
            raise UserError(
                f"{tar.location} is Kaggle's ImageNet, whose validation labels are in {SOLUTION}. "
                "Put that file beside the tar; if the tar holds it, extract that one file."
            )
        labels = read_label_list(solution)
    return KaggleTar(tar, labels, replace(classes_beside(here), numbered=True))


def is_kaggles(tar: File) -> bool:
    return any(_TOP_FOLDERS.intersection(pairwise(each.path)) for each in islice(members(tar), _MEMBERS_TO_LOOK_AT))
