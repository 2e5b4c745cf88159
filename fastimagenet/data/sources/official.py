"""ImageNet as it is served: image-net.org's tars and devkit, a tar for each class, Kaggle's copy, and Tiny ImageNet."""

import struct
import zlib
from collections.abc import Iterator
from itertools import islice, pairwise

from fastimagenet.data.sources.base import Archives, Classes, Source, SourceImage
from fastimagenet.data.sources.classes import read_titles
from fastimagenet.data.sources.containers import Content, File, Folder, Listing, members, read_content, read_text
from fastimagenet.data.sources.folders import Folders, TarredFolders, find_split_folders
from fastimagenet.data.sources.imagenet import DEVKIT, IMAGES, WNID, validation_name
from fastimagenet.data.sources.label_lists import LabelList, read_label_lists
from fastimagenet.data.sources.layouts import are_class_tars, split_folders
from fastimagenet.data.sources.names import (
    TINY_ANNOTATIONS,
    is_image,
    is_tar,
    split_of_whole,
    splits_of_folders,
    tar_stem,
)
from fastimagenet.data.sources.tables import LabelRow
from fastimagenet.errors import UserError
from fastimagenet.utils.class_lists import composed

SYNSETS = "meta.mat"
SYNSET_FIELDS = ("ILSVRC2012_ID", "WNID", "words", "num_children")
GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
_TARS = {"train": "ILSVRC2012_img_train.tar", "val": "ILSVRC2012_img_val.tar"}
_SOLUTION = "LOC_val_solution.csv"
_MAPPING = "LOC_synset_mapping.txt"
_KAGGLES_FOLDERS = {("ILSVRC", "Annotations"), ("ILSVRC", "Data"), ("ILSVRC", "ImageSets")}
_MEMBERS_TO_LOOK_AT = 12
# Of MATLAB's file format, in which the devkit lists its classes.
_HEADER_BYTES = 128
_LITTLE_ENDIAN_LEVEL_5 = b"\x00\x01IM"
_COMPRESSED = 15
_CHARACTER_ARRAY = 4
# By the file's code for a data type.
_NUMBERS = {1: "b", 2: "B", 3: "h", 4: "H", 5: "i", 6: "I", 7: "f", 9: "d", 12: "q", 13: "Q"}
_ENCODINGS = {2: "latin-1", 4: "utf-16-le", 16: "utf-8", 17: "utf-16-le"}
_MAX_BYTES = 64 << 20


def find_official(here: Listing) -> Source | None:
    """Find the official tars, or what was unpacked from them with the devkit beside it."""
    tars = {split: [file] for split, name in _TARS.items() if (file := here.file(name))}
    kits: list[File | Folder] = [*here.files, *here.folders]
    if not (tars or any(each.name.startswith(DEVKIT) for each in kits)):
        return None
    # People leave the tars beside what they have unpacked.
    unpacked = {
        split: each for split, each in split_folders(here).items() if split not in tars or each.listing.has_images()
    }
    tars = {split: files for split, files in tars.items() if split not in unpacked}
    val_is_flat = "val" in unpacked and unpacked["val"].listing.images
    classes, labels = _read_devkit(here) if tars or val_is_flat else (None, None)
    if val_is_flat:
        unpacked["val"] = unpacked["val"]._replace(labels=labels)
    if not tars:
        return Folders(unpacked, None, "unpacked ImageNet with the devkit", classes) if labels else None
    if "val" in tars and not labels:
        raise UserError(
            f"The labels of {tars['val'][0].location} are in {DEVKIT}.tar.gz, which is not beside it. "
            "Download that from image-net.org into the same folder."
        )

    def read(split: str, tar: File) -> Iterator[SourceImage]:
        for path, nbytes, content, archive in members(tar, nested=True):
            if not is_image(path[-1]):
                continue
            if split == "val" and labels:
                _, wnid = labels.place(path[-1], split)
            elif len(path) < 2 or not WNID.fullmatch(wnid := path[-2]):
                raise UserError(f"{archive} has {path[-1]} outside any class's tar. Download it again.")
            yield SourceImage(split, "/".join([split, *path]), wnid, nbytes, content, archive)

    form = "the official ImageNet tars" + "".join(f" and the folder {each.prefix}" for each in unpacked.values())
    source = Archives(form, tars, read, classes, Folders(unpacked) if unpacked else None)
    source.imagenet = True
    return source


def find_class_tars(here: Listing, labels: LabelList | None = None) -> Source | None:
    """Find a tar for each class. `labels` may only be for another split, which is kept in another way."""

    def read(split: str, tar: File) -> Iterator[SourceImage]:
        stem = tar_stem(tar.name)
        name = None
        for path, nbytes, content, archive in members(tar):
            if is_image(path[-1]):
                if path[:-1] not in ([], [stem]):
                    raise UserError(f"{archive} has folders, and so is not one class. Unpack the tars.")
                name = f"{split}/{stem}/{path[-1]}"
                if labels and labels.row_for(name, split):
                    raise _cannot_be_listed(tar, labels)
                yield SourceImage(split, name, composed(stem), nbytes, content, archive)
        if name is None:
            raise UserError(f"No images in {tar.location}. Download it again, or remove it.")

    form = "a tar for each class"
    if not labels and (tars := _class_tars(here)):
        return Archives(form, {split_of_whole(here.name): tars}, read)
    split_of = splits_of_folders([folder.name for folder in here.folders])
    found = {
        folder.name: tars
        for folder in here.folders
        if split_of.get(folder.name) in IMAGES and (tars := _class_tars(folder.listing(), labels))
    }
    by_split = {split_of[name]: tars for name, tars in found.items()}
    if not found or len(by_split) < len(found):
        return None
    folders = [each for each in here.folders if each.name not in found]
    files = [file for file in here.files if file.name not in map(_TARS.get, by_split)]
    others = Listing(here.name, here.location, folders, files)
    if rest := (None if labels else find_official(others)) or find_split_folders(others, labels):
        return Archives(f"{form}, and {rest.form}", by_split, read, rest.classes, rest)
    return Archives(form, by_split, read)


def find_kaggle(here: Listing) -> Source | None:
    # Annotations/ has the same folders, with boxes in place of images.
    images = here.below("ILSVRC", "Data", "CLS-LOC") or here.below("Data", "CLS-LOC")
    if not images and here.file(_SOLUTION):
        images = here  # train/ and val/ have been moved up
    if not images or not (splits := split_folders(images)):
        return None
    if "val" in splits and splits["val"].listing.images:
        labels = _kaggles_labels(here, "Give the folder that holds both it and ILSVRC/.")
        splits["val"] = splits["val"]._replace(labels=labels)
    return _as_kaggles(Folders(splits), "Kaggle's ImageNet", here)


def find_kaggle_tar(here: Listing, labels: LabelList | None) -> Source | None:
    if not (tar := next(filter(_is_kaggles, here.files), None)):
        return None
    labels = labels or _kaggles_labels(
        here, "Put that file beside the tar; if the tar holds it, extract that one file."
    )
    return _as_kaggles(TarredFolders([tar], labels), "Kaggle's ImageNet in a tar", here)


def find_tiny(here: Listing) -> Source | None:
    val = here.below("val")
    if not val or not (annotations := val.file(TINY_ANNOTATIONS)) or not (splits := split_folders(here)):
        return None
    rows = [line.split() for line in read_text(annotations).split("\n") if line.strip()]  # name, wnid, box
    if short := [row[0] for row in rows if len(row) < 2]:
        raise UserError(f"{annotations.location} gives {short[0]} no class. Download it again.")
    # The labels hold also where a script has moved the images into class folders, and left images/ empty.
    labels = LabelList({annotations.location: (LabelRow(*row[:2]) for row in rows)})
    splits["val"] = splits["val"]._replace(labels=labels)
    return Folders(splits, None, "Tiny ImageNet", Classes(titles=read_titles(here.file("words.txt"))))


def with_its_labels(file: File, folder: Folder) -> Listing:
    """Return a listing of only `file`, and of the label files beside it in `folder` if it is one of ImageNet's tars."""
    if not (file.name in _TARS.values() or _is_kaggles(file)):
        return Listing("", file.location, [], [file])
    wanted = DEVKIT if file.name in _TARS.values() else (_SOLUTION, _MAPPING)
    beside = folder.listing()
    folders = [each for each in beside.folders if each.name.startswith(wanted)]
    return Listing("", beside.location, folders, [file, *(f for f in beside.files if f.name.startswith(wanted))])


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


def _cannot_be_listed(tar: File, labels: LabelList) -> UserError:
    return UserError(
        f"{labels.location} cannot label the images in {tar.location}, since a tar in a split's folder is read as one "
        "class. Unpack the tars; or, if they are named by wnid, give --labels only the rows of the other split."
    )


def _is_kaggles(file: File) -> bool:
    start = islice(members(file), _MEMBERS_TO_LOOK_AT)
    return is_tar(file.name) and any(_KAGGLES_FOLDERS.intersection(pairwise(each.path)) for each in start)


def _kaggles_labels(here: Listing, remedy: str) -> LabelList:
    if not (solution := here.file(_SOLUTION)):
        raise UserError(f"The validation labels are in Kaggle's {_SOLUTION}, which is not in {here.location}. {remedy}")
    return read_label_lists({solution: None})


def _as_kaggles(source: Source, form: str, here: Listing) -> Source:
    source.form = form
    source.imagenet = True
    source.classes.titles = read_titles(here.file(_MAPPING))
    source.classes.names = sorted(source.classes.titles) or None
    return source


def _read_devkit(here: Listing) -> tuple[Classes | None, LabelList | None]:
    """Return the classes and the validation labels of a devkit that is here, packed or not. Its ids are not labels."""
    files: dict[str, Content]
    if tar := next((file for file in here.files if file.name.startswith(DEVKIT) and is_tar(file.name)), None):
        files = {member.path[-1]: member.content for member in members(tar)}
    elif data := here.below(DEVKIT, "data"):
        files = {file.name: file for file in data.files}
    else:
        return None, None
    location = f"{DEVKIT} in {here.location}"
    try:
        synsets = read_structs(read_content(files[SYNSETS]), "synsets", SYNSET_FIELDS)
        leaves = [(int(number), str(wnid), str(words)) for number, wnid, words, children in synsets if children == 0]
        wnid_of = {number: wnid for number, wnid, _ in leaves}
        wnids = [wnid_of[int(word)] for word in read_content(files[GROUND_TRUTH]).split()]
        if len(wnids) != IMAGES["val"]:
            raise ValueError(f"{len(wnids):,} labels")
    except Exception as error:  # a damaged file can fail in many ways
        raise UserError(
            f"{location} lacks a sound data/{SYNSETS} or data/{GROUND_TRUTH} ({error}). Download the devkit again."
        ) from None
    titles = {wnid: words for _, wnid, words in leaves}
    rows = (LabelRow(validation_name(number), wnid) for number, wnid in enumerate(wnids, 1))
    return Classes(names=sorted(titles), titles=titles), LabelList({location: rows})


def read_structs(file: bytes, variable: str, fields: tuple[str, ...]) -> list[tuple[str | float, ...]]:
    """Return the `fields` of each struct in `variable`. Each has to be a text or a single number."""
    if not file[:_HEADER_BYTES].endswith(_LITTLE_ENDIAN_LEVEL_5):
        raise ValueError("not a MATLAB level 5 file")
    for kind, content in _elements(file[_HEADER_BYTES:]):
        if kind == _COMPRESSED:
            inflater = zlib.decompressobj()
            _, content = next(_elements(inflater.decompress(content, _MAX_BYTES)))
            if not inflater.eof:  # only at the end is the checksum compared
                raise ValueError("cut short")
        _flags, _shape, name, *rest = (part for _, part in _elements(content))
        if name.decode() == variable:
            width, padded_names, *values = rest
            names = [each.rstrip(b"\0").decode() for (each,) in struct.iter_unpack(f"{width[0]}s", padded_names)]
            columns = (map(_value, values[names.index(field) :: len(names)]) for field in fields)
            return list(zip(*columns, strict=True))
    raise ValueError(f"no variable {variable}")


def _elements(content: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(content):
        kind, length = struct.unpack_from("<II", content, offset)
        if kind >> 16:  # up to 4 bytes share 8 with their tag
            yield kind & 0xFFFF, content[offset + 4 : offset + 4 + (kind >> 16)]
            offset += 8
        else:
            yield kind, content[offset + 8 : offset + 8 + length]
            offset += 8 + length + (0 if kind == _COMPRESSED else -length % 8)


def _value(array: bytes) -> str | float:
    (_, flags), _shape, _name, (kind, content) = _elements(array)
    if flags[0] == _CHARACTER_ARRAY:
        return content.decode(_ENCODINGS[kind])
    return struct.unpack(f"<{_NUMBERS[kind]}", content)[0]
