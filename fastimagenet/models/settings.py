"""What is known about weights besides their values: their network, classes and preprocessing."""

import json
import logging
import sys
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, InstanceOf, JsonValue, ValidationError
from torch import nn

from fastimagenet.data.loader.framing import DEFAULT_CROP_PCT, Filter, Side, crop_pct_for
from fastimagenet.data.loader.transfer import IMAGENET_MEAN, IMAGENET_STD
from fastimagenet.data.store.format import PLAIN
from fastimagenet.errors import UserError, first_line
from fastimagenet.models import from_timm, from_torchvision, from_transformers
from fastimagenet.models.build import library_of
from fastimagenet.models.preprocessing import Parts, Preprocessing, checked_parts
from fastimagenet.models.weight_files import Description
from fastimagenet.recipe.checks import scale_fault
from fastimagenet.storage import Location
from fastimagenet.utils.checksums import HOW_TO_KEEP_AN_EDIT, WrongChecksumError, checked

EXPORT_FORMAT = 1
# An export whose "activation" is "sigmoid" has this one, which versions that would take a softmax refuse.
MULTI_LABEL_EXPORT_FORMAT = 2
MULTI_LABEL_PROBLEM = "multi_label_classification"  # transformers' word, which it also reads in timm's config.json
EXPORT_NAME = "preprocessing.json"
# Builders' arguments that `build_model` works out for itself.
_SIZE_OPTIONS = ("img_size", "image_size", "input_size")
_PREFIXES = {"timm": from_timm.PREFIX, "transformers": from_transformers.PREFIX}

log = logging.getLogger(__name__)


class Settings(BaseModel):
    """What one source says about some weights. Whatever it does not say is left empty."""

    model_config = ConfigDict(allow_inf_nan=False)

    origin: str = ""  # where they were found
    arch: str | None = None
    options: dict[str, JsonValue] = {}
    built_for: Side | None = None
    classes: list[InstanceOf[str]] | None = None  # pydantic's own str refuses the names that are not UTF-8
    multi_label: bool = False  # whether each output is the logit of a sigmoid of its own
    is_checkpoint: bool = False  # of somebody's training, and not just a state dict
    transforms_input: bool = True  # if it is GoogLeNet or Inception, as those do that began with torchvision's weights
    parts: Parts = {}  # of the preprocessing

    @classmethod
    def of(cls, ours: Description, origin: str) -> "Settings":
        return cls.model_construct(
            origin=origin,
            options=ours.variant | ours.arch_options,
            built_for=ours.built_for,
            classes=ours.classes,
            multi_label=ours.multi_label,
            transforms_input=False,
            parts=dict(ours.preprocessing),
        )

    def overridden_by(self, other: "Settings") -> "Settings":
        if "mean" in self.parts and self._normalisation() != other._normalisation():
            log.warning("%s records another mean or std than %s, which is preferred.", self.origin, other.origin)
        said = {key: value for key, value in other if value}
        said["parts"] = self.parts | other.parts
        said["transforms_input"] = self.transforms_input and other.transforms_input
        return self.model_copy(update=said)

    def as_published(self, arch: str, file: str) -> "Settings":
        """Add the preprocessing of one of torchvision's own files."""
        if library_of(arch) != "torchvision" or not (weights := from_torchvision.published_as(arch, file)):
            return self
        return self.model_copy(
            update={"parts": self.parts | from_torchvision.preprocessing_of(weights), "origin": str(weights)}
        )

    def is_for(self, arch: str) -> bool:
        """A network of the user's own may go by any name."""
        return not self.arch or library_of(arch) == "own" or _model_of(self.arch) == _model_of(arch)

    def options_for(self, arch: str) -> dict[str, Any]:
        """Return the arguments for building `arch`. One library's mean nothing to another."""
        fit = not self.arch or (self.is_for(arch) and library_of(self.arch) == library_of(arch))
        return self.options if fit else {}

    def usual(self, arch: str) -> Parts:
        """Return the preprocessing that the library of `arch` has for it."""
        library = library_of(arch)
        if library == "timm":  # its tag, or else the checkpoint's, chooses among several
            tagged = "." not in arch and self.arch and self.is_for(arch) and from_timm.pretrained_settings(self.arch)
            config = tagged or from_timm.pretrained_settings(arch)
            return from_timm.preprocessing_of(config.to_dict()) if config else {}
        if library == "torchvision":  # other trainers keep to the crop of its first weights
            weights = from_torchvision.published(arch)
            return from_torchvision.preprocessing_of(next(iter(weights)) if self.is_checkpoint else weights.DEFAULT)
        return from_transformers.preprocessing_of(arch)[0] if library == "transformers" else {}

    def preprocessing_for(self, arch: str, network: nn.Module, file: str, given: Parts, remedy: str) -> Preprocessing:
        """Return what is `given`, or else what the weights were scored with, or else the likeliest, with a warning."""
        known = self.parts | given
        assumed = [name for name in ("mean", "std", "crop_pct", "interpolation") if name not in known]
        usual = (self.usual(arch) or declared_preprocessing(network)) if assumed else {}
        result = Preprocessing().replace(**usual | self.parts).replace(**given)
        if "mean" in assumed or "std" in assumed:
            log.warning(
                "%s does not say how its images were prepared. Assuming %s, as is usual for %s. %s",
                *(file, _in_words(result, assumed), "this network" if library_of(arch) == "own" else arch, remedy),
            )
        elif "mean" not in given and (self.origin != file or self._normalisation() != (IMAGENET_MEAN, IMAGENET_STD)):
            log.info("Normalising with mean %s and std %s, from %s.", *self._normalisation(), self.origin)
        return result

    def classes_for(self, outputs: int) -> list[str] | None:
        return self.classes if self.classes and len(self.classes) == len(set(self.classes)) == outputs else None

    def _normalisation(self) -> tuple[Any, Any]:
        return self.parts.get("mean"), self.parts.get("std")


def _in_words(preprocessing: Preprocessing, names: list[str]) -> str:
    values = dict(preprocessing) | {"crop_pct": f"{preprocessing.crop_pct:.3g}"}
    *first, last = (f"{name} {values[name]}" for name in names)
    return f"{', '.join(first)} and {last}" if first else last


def declared_preprocessing(network: nn.Module) -> Parts:
    """Return that of a model within `network` that came from timm, transformers or `load_model`."""
    for module in network.modules():
        if isinstance(preprocess := getattr(module, "preprocess", None), Preprocessing):
            return dict(preprocess)
        config = getattr(module, "pretrained_cfg", None)
        if isinstance(config, dict) and len(config.get("mean", ())) == len(config.get("std", ())) == 3:
            return from_timm.preprocessing_of(config)
        is_transformers = "transformers" in sys.modules and isinstance(
            module, sys.modules["transformers"].PreTrainedModel
        )
        if is_transformers and module.name_or_path and module.main_input_name == "pixel_values":
            parts, is_bgr = from_transformers.preprocessing_of(str(module.name_or_path))
            if is_bgr:
                raise UserError(f"{module.name_or_path} takes BGR. Load it with fastimagenet.load_model, to take RGB.")
            return parts
    return {}


def settings_beside(folder: Location) -> Settings | None:
    """Return what our export or timm's wrote beside the weights. Other programs use these file names too."""
    for name, parse in ((EXPORT_NAME, _of_export), ("config.json", _of_timm)):
        origin = f"{folder.address}/{name}"
        try:
            given = None if (text := folder.read(name)) is None else json.loads(text)
            if isinstance(given, dict) and (found := parse(given, folder)):
                return found.model_copy(update={"origin": origin})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            other = "If it is not about these weights, move them to another folder."
            advice = HOW_TO_KEEP_AN_EDIT if isinstance(error, WrongChecksumError) else other
            raise UserError(f"{origin} is damaged ({_problem(error)}). Copy it again. {advice}") from None
    return None


def upgrade_export(stored: dict[str, Any], folder: Location) -> dict[str, Any]:
    """Return the preprocessing.json of any earlier export as one of today's."""
    if stored["format"] > (MULTI_LABEL_EXPORT_FORMAT if stored.get("activation") == "sigmoid" else EXPORT_FORMAT):
        raise UserError(f"The export in {folder.address} is too new for this version. Upgrade fastimagenet.")
    classes = stored.get("classes") or (folder.read("classes.txt") or b"").decode().splitlines()
    first = {"crop_pct": DEFAULT_CROP_PCT, "resize_mode": "crop", "centre_rounding": "nearest", "appearance": PLAIN}
    return first | {"activation": "softmax"} | stored | {"classes": classes or None}


def _of_export(given: dict[str, Any], folder: Location) -> Settings | None:
    if not given.keys() & {"library", "arch"} or "library" not in checked(given):
        return None
    given = upgrade_export(given, folder)
    parts = {name: given["crop" if name == "size" else name] for name in Preprocessing.model_fields}
    arch = _PREFIXES.get(given["library"], "") + given["arch"]
    multi_label = given["activation"] == "sigmoid"
    return _settings(
        given["options"], parts, arch=arch, classes=given["classes"], multi_label=multi_label, transforms_input=False
    )


def _of_timm(given: dict[str, Any], _: Location) -> Settings | None:
    if not (isinstance(given.get("architecture"), str) and given.keys() & {"pretrained_cfg", "mean"}):
        return None
    inner = given.get("pretrained_cfg", given)  # early files have one level
    names = given.get("label_names") or inner.get("label_names")
    return _settings(
        given.get("model_args") or {},
        from_timm.preprocessing_of(inner) | {"size": inner.get("input_size")},
        arch=from_timm.PREFIX + given["architecture"],
        classes=names if isinstance(names, list) else None,
        multi_label=given.get("problem_type") == MULTI_LABEL_PROBLEM,
    )


def settings_within(content: object, file: str) -> Settings:
    """Return what a checkpoint's command line says. The names are those of timm, DeiT and torchvision's references."""
    outer = content if isinstance(content, dict) else {}
    args = getattr(outer.get("args"), "__dict__", {}) | (outer["args"] if isinstance(outer.get("args"), dict) else {})
    arch = next((name for name in (args.get("model"), outer.get("arch")) if isinstance(name, str)), None)
    options = args["model_kwargs"] if isinstance(args.get("model_kwargs"), dict) else {}
    if "gp" in args:  # only timm has --gp
        arch = arch and from_timm.PREFIX + arch
        options = options | {"global_pool": args["gp"], "bn_eps": args.get("bn_eps")}
    elif isinstance(config := outer.get("pretrained_cfg"), dict):  # a whole model of timm's was saved
        arch = f"{from_timm.PREFIX}{config.get('architecture')}"
        pooling = outer.get("global_pool")
        options = {"global_pool": pooling} if isinstance(pooling, str) else {}
    is_checkpoint = any(isinstance(each, dict) for each in outer.values())
    signs_of_pretraining = (outer.get("transform_input"), args.get("weights"), args.get("pretrained"))
    try:
        return _settings(
            {key: value for key, value in json.loads(json.dumps(options)).items() if value is not None},
            _preprocessing_in(args),
            origin=file,
            arch=arch,
            classes=_mmengine_classes(outer),
            is_checkpoint=is_checkpoint,
            transforms_input=not is_checkpoint or any(signs_of_pretraining),
        )
    except (ValueError, TypeError, KeyError, ArithmeticError, RuntimeError) as error:
        log.warning("Ignoring the arguments that %s records (%s).", file, _problem(error))
        return Settings(is_checkpoint=is_checkpoint)


def _preprocessing_in(args: dict[str, Any]) -> Parts:
    parts = {
        "size": args.get("val_crop_size") or args.get("input_size") or args.get("img_size"),
        "crop_pct": args.get("crop_pct") or args.get("eval_crop_ratio"),
        "resize_mode": from_timm.CROP_MODES[args["crop_mode"]] if args.get("crop_mode") else None,
        **{key: args.get(key) or None for key in ("interpolation", "mean", "std")},
    }
    if "val_resize_size" in args:  # torchvision's references
        crop_pct = crop_pct_for(_last(parts["size"]), _last(args["val_resize_size"]))
        parts |= {"crop_pct": crop_pct, "mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    elif "train_interpolation" in args and "gp" not in args:  # DeiT and its descendants
        is_usual = args.get("imagenet_default_mean_and_std", True)
        parts |= {"mean": IMAGENET_MEAN, "std": IMAGENET_STD} if is_usual else {"mean": [0.5], "std": [0.5]}
        if "crop_pct" in args and _last(parts["size"] or 0) >= 384:  # ConvNeXt's and BEiT's
            parts |= {"crop_pct": 1.0, "resize_mode": "squash" if "head_init_scale" in args else "crop"}
        parts |= {"crop_pct": parts["crop_pct"] or 0.875, "interpolation": "bicubic"}
    if parts["interpolation"] not in (None, *get_args(Filter)):
        log.warning(
            "These weights were scored with the filter %r, which we lack. Using bicubic.", parts["interpolation"]
        )
        parts["interpolation"] = "bicubic"
    return parts


def _mmengine_classes(outer: dict[str, Any]) -> list[str] | None:
    names: Any = outer
    for key in ("meta", "dataset_meta", "classes"):
        names = names.get(key) if isinstance(names, dict) else None
    return list(map(str, names)) if isinstance(names, list | tuple) else None


def _settings(options: dict[str, Any], parts: Parts, **more: Any) -> Settings:
    """Check what a file says, or raise a ValueError."""
    for key in ("mean", "std"):
        if isinstance(values := parts.get(key), list | tuple) and len(values) == 1:
            parts[key] = values * 3
    parts = checked_parts(parts | {"size": _last(parts["size"])})
    if scale_fault(parts.get("mean", IMAGENET_MEAN), parts.get("std", IMAGENET_STD)):
        raise ValueError("its mean or std is not for pixels from 0 to 1")
    sizes = () if "model_type" in options else _SIZE_OPTIONS  # in transformers, the size is a part of the configuration
    return Settings(
        options={key: value for key, value in options.items() if key not in ("num_classes", *sizes)},
        built_for=next((_last(options[key]) for key in sizes if key in options), None),
        parts=parts,
        **more,
    )


def _last(sides: Any) -> Any:
    return sides[-1] if isinstance(sides, list | tuple) and sides else sides


def _problem(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg'].lower()}"
    return f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)


def _model_of(arch: str) -> str:
    return arch.removeprefix(from_timm.PREFIX).partition(".")[0]
