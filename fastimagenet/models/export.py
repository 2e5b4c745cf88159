"""`export`: trained weights for programs that do not have fastimagenet."""

import copy
import json
import logging
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torchvision
from PIL import Image
from torch import nn

from fastimagenet.data.store.format import PLAIN
from fastimagenet.errors import UserError, first_line, require, some_of
from fastimagenet.models import from_timm, from_torchvision, from_transformers
from fastimagenet.models.build import library_of
from fastimagenet.models.from_transformers import Pooled
from fastimagenet.models.layers import logits_of
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.models.settings import EXPORT_FORMAT, EXPORT_NAME, MULTI_LABEL_EXPORT_FORMAT, MULTI_LABEL_PROBLEM
from fastimagenet.models.trained import Trained, load_trained
from fastimagenet.models.weight_files import Description, with_checksums
from fastimagenet.runs import TRAINED_ON_KEY
from fastimagenet.utils.checksums import with_checksum
from fastimagenet.utils.files import checked_folder, replacing_files, sole_writer

_WEIGHTS = "model.safetensors"
_NAMES = (
    EXPORT_NAME,  # first, since it marks a folder as an export
    "classes.txt",
    "config.json",
    "preprocessor_config.json",
    _WEIGHTS,
    "model.pth",
    "model.onnx.data",
    "model.onnx",
)
_LARGEST_IN_ONE_FILE = 1536 * 2**20  # bytes of weights; an ONNX file ends at 2 GiB
_NOT_FOR_A_LINE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")

log = logging.getLogger(__name__)


def export(weights: str, out: Path, *, arch: str | None = None, onnx: bool = False) -> list[str]:
    """Write the weights of a run, or of one of its files, into `out`. Returns the names of the files."""
    out = checked_folder("--out", out)
    _require_free(out)
    for module in ("onnx", "onnxscript") if onnx else ():
        require(module, "onnx", "--onnx")
    trained = load_trained(weights, arch)
    described = trained.description
    if described is None:
        raise UserError(f"{weights} was not trained here. Give a run folder, its model.safetensors or a checkpoint.")
    arch = arch or described.arch
    lacking = "its blurpool" if described.blurpool else "a head" if isinstance(trained.network, Pooled) else None
    if lacking and not onnx:
        raise UserError(
            f"The stock {arch} cannot give the answers of {weights}, since it lacks {lacking}. Add --onnx, whose graph "
            "has that, or load it with fastimagenet.load_model."
        )
    about = _about(trained, described, arch)
    with sole_writer(out), replacing_files(out, _NAMES) as staging:
        _require_free(out)
        (staging / EXPORT_NAME).write_text(json.dumps(with_checksum(about), indent=1) + "\n")
        (staging / "classes.txt").write_text(_class_lines(described.classes), encoding="utf-8")
        if not lacking:
            _write_stock_files(trained, about, described.trained_on, staging)
            _require_same_network(trained, about, staging)
        if onnx:
            _write_onnx(trained, about, staging / "model.onnx")
    _point_out_other_pixels(described)
    if trained.is_multi_label:
        log.info("The network is multi-label, and returns logits. Take the sigmoid of each, and not their softmax.")
    return [name for name in _NAMES if (out / name).exists()]


def _point_out_other_pixels(described: Description) -> None:
    appearance = described.appearance
    is_rescaled = appearance.white_level not in (None, PLAIN.white_level)
    if is_rescaled or (described.had_transparency and appearance.background):
        log.warning(
            "The run was trained on transparent or 16-bit pictures, which Pillow's convert() turns into other pixels. "
            "Prepare them as `appearance` in %s says.",
            EXPORT_NAME,
        )
    if described.rect_val or described.flip_average or described.val_source != "full":
        log.info(
            "The run did not validate on plain centre crops of unresized images. For the score with the exported "
            "preprocessing, evaluate with --source full --no-rect --no-flip-average."
        )


def _require_free(out: Path) -> None:
    present = [name for name in _NAMES if (out / name).exists()]
    if present and EXPORT_NAME not in present:
        raise UserError(f"{out} has {some_of(present)}, and is not an earlier export. Choose another --out.")


def _class_lines(classes: list[str]) -> str:
    """A line break in a name would shift every later label, and a name that is not UTF-8 cannot be written."""
    lines = [_NOT_FOR_A_LINE.sub(lambda found: ascii(found[0])[1:-1], name) for name in classes]
    if changed := [line for line, name in zip(lines, classes, strict=True) if line != name]:
        log.warning(
            "classes.txt spells out the line breaks, control characters or bytes that are not UTF-8 in %s. "
            "preprocessing.json has the exact names.",
            some_of(changed, 3),
        )
    return "".join(f"{line}\n" for line in lines)


def _about(trained: Trained, described: Description, arch: str) -> dict[str, Any]:
    """Return the content of preprocessing.json."""
    library = library_of(arch)
    built_for = described.built_for
    preprocessing = trained.preprocessing
    options: dict[str, Any] = {}
    if library == "timm" and from_timm.takes_one_size(arch):
        resizing = from_timm.resizing_options(trained.network, built_for) if trained.size != built_for else {}
        options = {"img_size": built_for, **resizing}
    elif library == "torchvision":
        options = from_torchvision.needed_options(arch, built_for)
    side = preprocessing.resized_side
    return {
        "format": MULTI_LABEL_EXPORT_FORMAT if trained.is_multi_label else EXPORT_FORMAT,
        "library": library,
        "arch": arch.removeprefix(from_timm.PREFIX).removeprefix(from_transformers.PREFIX),
        "options": {"num_classes": trained.outputs, **options, **described.variant, **described.arch_options},
        "channels": "RGB",
        "resize": [side, side] if preprocessing.resize_mode == "squash" else side,
        "antialias": True,
        "crop": trained.size,
        **preprocessing.model_dump(mode="json", exclude={"size"}),
        "outputs": "logits",
        "activation": "sigmoid" if trained.is_multi_label else "softmax",  # which turns them into probabilities
        "classes": described.classes,
    }


def _problem_type(about: dict[str, Any]) -> str | None:
    """The pipeline of transformers chooses its activation by this, for a model of timm's too."""
    return MULTI_LABEL_PROBLEM if about["activation"] == "sigmoid" else None


def _write_stock_files(trained: Trained, about: dict[str, Any], trained_on: str, folder: Path) -> None:
    """Write the network as its own library keeps it. `trained_on` is the run's record of its images."""
    network = trained.network
    preprocessing = trained.preprocessing
    tensors = network.state_dict()
    if about["library"] == "transformers":
        _save_for_transformers(network, about, preprocessing, folder)
        tensors = safetensors.torch.load((folder / _WEIGHTS).read_bytes())  # under the names that it keeps on disk
    elif about["library"] == "timm":
        (folder / "config.json").write_text(json.dumps(_timm_config(network, about, preprocessing), indent=1) + "\n")
    else:
        with (folder / "model.pth").open("wb") as file:
            torch.save(tensors, file)
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    (folder / _WEIGHTS).unlink(missing_ok=True)
    metadata = {"format": "pt"} | ({TRAINED_ON_KEY: trained_on} if trained_on else {})
    (folder / _WEIGHTS).write_bytes(safetensors.torch.save(tensors, with_checksums(tensors, metadata)))


def _load_stock(about: dict[str, Any], folder: Path) -> nn.Module:
    """Return the network that a user of its library gets from `folder`."""
    if about["library"] == "timm":
        return from_timm.import_timm().create_model(f"local-dir:{folder}", pretrained=True)
    if about["library"] == "transformers":
        with from_transformers.library_for("the export") as library:
            model = library.AutoModelForImageClassification.from_pretrained(folder)
        model.register_forward_hook(lambda _, __, outputs: outputs[0])
        return model
    network = torchvision.models.get_model(about["arch"], **about["options"])
    network.load_state_dict(torch.load(folder / "model.pth"))
    return network


def _timm_config(network: Any, about: dict[str, Any], preprocessing: Preprocessing) -> dict[str, Any]:
    size = preprocessing.size
    classes = about["classes"]
    crop_mode = next(theirs for theirs, ours in from_timm.CROP_MODES.items() if ours == preprocessing.resize_mode)
    return {
        "architecture": about["arch"].partition(".")[0],
        "num_classes": len(classes),
        "label_names": classes,
        **({"problem_type": problem} if (problem := _problem_type(about)) else {}),
        "model_args": {key: value for key, value in about["options"].items() if key != "num_classes"},
        "pretrained_cfg": {
            **{key: network.pretrained_cfg.get(key) for key in ("first_conv", "classifier", "fixed_input_size")},
            **preprocessing.model_dump(include={"interpolation", "mean", "std"}),
            "num_classes": len(classes),
            "input_size": [3, size, size],
            "crop_pct": preprocessing.exact_crop_pct,
            "crop_mode": crop_mode,
        },
    }


def _save_for_transformers(network: Any, about: dict[str, Any], preprocessing: Preprocessing, folder: Path) -> None:
    classes = about["classes"]
    size = preprocessing.size
    side = preprocessing.resized_side
    with from_transformers.library_for("this network") as library:
        model = _rebuilt_for(network.eval(), size)
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {name: output for output, name in enumerate(classes)}
        model.config.problem_type = _problem_type(about)
        model.save_pretrained(folder)
        if preprocessing.resize_mode == "pad":
            return log.warning("No processor of transformers pads as this run did. Follow preprocessing.json.")
        # This one does only what its settings say.
        library.BitImageProcessor(
            size={"shortest_edge": side} if preprocessing.resize_mode == "crop" else {"height": side, "width": side},
            crop_size={"height": size, "width": size},
            resample=Image.Resampling[preprocessing.interpolation.upper()],
            image_mean=list(preprocessing.mean),
            image_std=list(preprocessing.std),
        ).save_pretrained(folder)


@torch.no_grad()
def _rebuilt_for(network: Any, size: int) -> Any:
    """A stock ViT takes one size. Ours resizes its position embedding at each call, and this does so once."""
    embeddings = {name: each for name, each in network.named_modules() if hasattr(each, "interpolate_pos_encoding")}
    config = copy.deepcopy(network.config)
    vision = getattr(config, "vision_config", config)
    if not embeddings or from_transformers.size_of(config) == size:
        return network
    with suppress(ValueError, RuntimeError):  # some take any size as they are
        network.forward(torch.zeros(1, 3, size, size))
        return network
    vision.image_size = size if isinstance(vision.image_size, int) else [size, size]
    rebuilt = type(network)(config)
    state = network.state_dict()
    for name, wanted in rebuilt.state_dict().items():
        owner = next((each for prefix, each in embeddings.items() if name.startswith(prefix)), None)
        if owner and wanted.shape != state[name].shape:
            tokens = torch.zeros(1, *wanted.shape[-2:])
            state[name] = owner.interpolate_pos_encoding(tokens, size, size).reshape(wanted.shape)
    rebuilt.load_state_dict(state)
    return rebuilt


@torch.no_grad()
def _require_same_network(trained: Trained, about: dict[str, Any], folder: Path) -> None:
    if about["library"] == "own":
        return
    images = torch.randn(1, 3, trained.size, trained.size, generator=torch.Generator().manual_seed(0))
    ours = logits_of(trained.network.eval()(images))
    try:
        theirs = logits_of(_load_stock(about, folder).eval()(images))
        torch.testing.assert_close(
            theirs, ours, rtol=1e-3, atol=1e-3 * ours.nan_to_num().abs().max().item(), equal_nan=True
        )
    except Exception as error:  # the libraries raise many types
        raise UserError(
            f"Stock {about['library']} would not give this network's outputs ({first_line(error)}), so nothing is "
            "written. Load the run with fastimagenet.load_model."
        ) from None


def _write_onnx(trained: Trained, about: dict[str, Any], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    for module in trained.network.modules() if about["library"] == "transformers" else ():
        if hasattr(module, "set_attn_implementation"):  # torch cannot export Swin's fused attention
            module.set_attn_implementation("eager")  # type: ignore[operator]
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                trained.network.eval(),
                (torch.zeros(2, 3, trained.size, trained.size),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"torch cannot turn this network into ONNX: {cause}.\nLeave out --onnx.") from None
    assert program
    preprocessing = {key: value for key, value in about.items() if key != "classes"}
    program.model.metadata_props.update(preprocessing=json.dumps(preprocessing), classes=json.dumps(about["classes"]))
    weight_bytes = sum(each.nbytes for each in trained.network.state_dict().values())
    program.save(path, external_data=weight_bytes > _LARGEST_IN_ONE_FILE)
