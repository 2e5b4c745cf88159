"""`export`: trained weights for programs that do not have fastimagenet."""

import json
import logging
import os
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch

from fastimagenet.checksums import with_checksum
from fastimagenet.errors import UserError, first_line, some_of
from fastimagenet.extras import require
from fastimagenet.files import sole_writer, user_path
from fastimagenet.models import from_timm, from_torchvision, from_transformers
from fastimagenet.models.build import library_of
from fastimagenet.models.outputs import logits_of
from fastimagenet.models.pooled import Pooled
from fastimagenet.models.stock_files import load_stock, write_stock_files
from fastimagenet.models.trained import Trained, load_trained
from fastimagenet.models.weight_files import Description
from fastimagenet.store.format import PLAIN

FORMAT = 1
_MARK = "preprocessing.json"
_NAMES = (
    *(_MARK, "classes.txt", "config.json", "preprocessor_config.json"),
    *("model.safetensors", "model.pth", "model.onnx.data", "model.onnx"),
)
_LARGEST_IN_ONE_FILE = 1536 * 2**20  # bytes of weights; an ONNX file ends at 2 GiB
_STAGING = ".unfinished-export"
_NOT_FOR_A_LINE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")

log = logging.getLogger(__name__)


def export(weights: str, out: Path, *, arch: str | None = None, onnx: bool = False) -> list[str]:
    """Write the weights of a run, or of one of its files, into `out`. Returns the names of the files."""
    out = user_path(out)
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
    with sole_writer(out):
        _require_free(out)
        staging = out / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            (staging / _MARK).write_text(json.dumps(with_checksum(about), indent=1) + "\n")
            (staging / "classes.txt").write_text(_class_lines(described.classes), encoding="utf-8")
            if not lacking:
                write_stock_files(trained.network, about, trained.preprocessing, described.trained_on, staging)
                _require_same_network(trained, about, staging)
            if onnx:
                _write_onnx(trained, about, staging / "model.onnx")
            names = _move_in(staging, out)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    appearance = described.appearance
    if (described.had_transparency and appearance.background) or appearance.white_level not in (
        None,
        PLAIN.white_level,
    ):
        log.warning(
            "The run was trained on transparent or 16-bit pictures, which Pillow's convert() turns into other pixels. "
            "Prepare them as `appearance` in %s says.",
            _MARK,
        )
    if described.rect_val or described.flip_average or described.val_source != "full":
        log.info(
            "The run did not validate on plain centre crops of unresized images. For the score with the exported "
            "preprocessing, evaluate with --source full --no-rect --no-flip-average."
        )
    return names


def _require_free(out: Path) -> None:
    present = [name for name in _NAMES if (out / name).exists()]
    if present and _MARK not in present:
        raise UserError(f"{out} has {some_of(present)}, and is not an earlier export. Choose another --out.")


def _move_in(staging: Path, out: Path) -> list[str]:
    """All of an earlier export goes before any of this one comes, so that even a kill cannot leave some of each."""
    names = [name for name in _NAMES if (staging / name).exists()]
    for name in names:
        with (staging / name).open("rb") as file:
            os.fsync(file.fileno())
    for name in reversed(_NAMES):
        (out / name).unlink(missing_ok=True)
    for name in names:
        (staging / name).rename(out / name)
    return names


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
    library, built_for, preprocessing = library_of(arch), described.built_for or trained.size, trained.preprocessing
    options: dict[str, Any] = {}
    if library == "timm" and from_timm.takes_one_size(arch):
        resizing = from_timm.resizing_options(trained.network, built_for) if trained.size != built_for else {}
        options = {"img_size": built_for, **resizing}
    elif library == "torchvision":
        options = from_torchvision.needed_options(arch, built_for)
    side = preprocessing.resized_side
    return {
        "format": FORMAT,
        "library": library,
        "arch": arch.removeprefix(from_timm.PREFIX).removeprefix(from_transformers.PREFIX),
        "options": {"num_classes": trained.outputs, **options, **described.variant, **described.arch_options},
        "channels": "RGB",
        "resize": [side, side] if preprocessing.resize_mode == "squash" else side,
        "antialias": True,
        "crop": trained.size,
        **preprocessing.model_dump(mode="json", exclude={"size"}),
        "classes": described.classes,
    }


@torch.no_grad()
def _require_same_network(trained: Trained, about: dict[str, Any], folder: Path) -> None:
    if about["library"] == "own":
        return
    images = torch.randn(1, 3, trained.size, trained.size, generator=torch.Generator().manual_seed(0))
    ours = logits_of(trained.network.eval()(images))
    try:
        theirs = logits_of(load_stock(about, folder).eval()(images))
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
