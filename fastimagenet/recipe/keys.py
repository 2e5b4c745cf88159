"""The keys of a recipe. A field's description is what an error says it must be, and its docstring is what it means.

The manual's list of keys is made from both. Keep the fields in their order, since a run's digest depends on it.
"""

import json
import tomllib
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, field_validator

from fastimagenet.errors import UserError
from fastimagenet.user_code import is_reference

Pixels = Annotated[int, Field(ge=8, le=8192)]
StoredSize = Pixels | Literal["full"]
Rate = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
RateShape = Literal["constant", "linear", "cosine", "polynomial", "step", "triangular"]
Flip = Literal["random", "alternating", "none"]
CropShare = Annotated[float, Field(ge=0.1, le=2)]
AspectRatio = Annotated[float, Field(ge=0.01, le=100)]
Interpolation = Literal["bilinear", "bicubic", "random"]
ResizeMode = Literal["crop", "squash", "pad"]
Blurpool = bool | Literal["convs"]
ErasingMode = Literal["const", "rand", "pixel"]

BUILT_IN_OPTIMIZERS = ("sgd", "apex-sgd", "adamw", "lars", "muon", "lamb", "schedule-free-adamw")
MAX_EPOCHS = 10_000
REFERENCE_SIZE = 224

_PIXELS = "a whole number of pixels from 8 to 8192"
_STORED_SIZE = f'{_PIXELS}, or "full"'
_SWITCH = "true or false"
_FRACTION = "a number that is 0 or more and below 1"
_CODE = r"^([\w.]+:[\w.<>]+)?$"
_CODE_IN_WORDS = 'your own code as "module:function", or "" for none'
_OPTIMIZER = rf"^({'|'.join(BUILT_IN_OPTIMIZERS)}|[\w.]+:[\w.<>]+)$"
_OR_OFF = "a number above 0, or 0 for none"


class RecipeError(UserError, ValueError):
    """A recipe that cannot be used. Its text gives the place, the cause and the remedy."""


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Phase(_Table):
    """Consecutive epochs with one batch size. With a `start_size`, the image size ramps from that to `size`."""

    epochs: int = Field(ge=1, le=MAX_EPOCHS, description=f"a whole number from 1 to {MAX_EPOCHS}")
    """The length of the phase."""
    size: Pixels = Field(description=f"{_PIXELS}, or two of them as [first, last]")
    """The side of the crop that the network sees. `[first, last]` is a ramp that moves once an epoch."""
    start_size: Pixels | None = None  # written as size = [first, last]
    size_step: int = Field(16, ge=1, le=8192, description="a whole number of pixels from 1 to 8192")
    """The sizes within a ramp are multiples of this."""
    source: StoredSize = Field(description=_STORED_SIZE)
    """The stored size that crops are cut from, which is `size` unless you set it. The phase reads the smallest stored
    size at or above this one, and keeps that choice for the whole run."""
    batch: int = Field(ge=1, le=65_536, description="a whole number from 1 to 65536")
    """The number of images for each rank in a step."""
    lr: tuple[Rate, Rate] = Field(description="a number that is 0 or more, or two of them as [first, last]")
    """The learning rate. `[first, last]` is a linear ramp that reaches `last` on the phase's last step."""
    min_scale: float = Field(0.08, gt=0, le=1, description="a share of the image's area, above 0 and at most 1")
    """The least share of an image's area in a training crop."""
    rect_val: bool = Field(False, description=_SWITCH)
    """Validate on rectangles that follow the images' shapes, in place of squares."""
    val_size: Pixels = Field(description=_PIXELS)
    """Validation resizes the short side to `val_size / crop_pct`, and cuts out the centre. It is `size` unless you set
    it."""
    val_source: StoredSize = Field(description=_STORED_SIZE)
    """The stored size that validation reads, which is `source` unless you set it."""

    @field_validator("lr", mode="before")
    @classmethod
    def _as_ramp(cls, rate: Any) -> Any:
        return tuple(rate) if isinstance(rate, list | tuple) else (rate, rate)

    def sizes(self) -> list[int]:
        """The size of each epoch. A ramp's ends are exact, and what lies between is a multiple of `size_step`."""
        first = self.start_size or self.size
        last = self.size
        between = (first + (last - first) * epoch / (self.epochs - 1) for epoch in range(1, self.epochs - 1))
        rounded = (round(size / self.size_step) * self.size_step for size in between)
        return [first, *(sorted((first, size, last))[1] for size in rounded), last][-self.epochs :]


class RecipeKeys(_Table):
    """The keys that hold for a whole run, and what follows from them. `Recipe` adds loading and changing them."""

    # Network and precision

    arch: str = Field("resnet50", min_length=1, description='a model\'s name in quotes, such as "resnet50"')
    """The network: a name from torchvision, `timm:NAME`, `hf:NAME`, or your own `module:function`."""
    arch_options: dict[str, Any] = Field(
        {}, description="a table of the model's own arguments, such as {drop_rate = 0.1}"
    )
    """Further arguments for the function that builds the network."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] | None = Field(None, description=_FRACTION)
    """The rate of stochastic depth in the last block. Without it, the model keeps its own."""
    drop_path_ramp: bool = Field(True, description=_SWITCH)
    """`false` gives every block the rate `drop_path`, as DeiT III does."""
    ranks: int = Field(8, ge=1, le=65_536, description="a whole number from 1 to 65536")
    """The number of GPUs that the recipe is written for. The global batch is `ranks` x `batch`, however many processes
    run it."""
    precision: Literal["fp16", "bf16", "fp32"] = Field("fp16", description='"fp16", "bf16" or "fp32"')
    """The number format of the network. Its master weights are always fp32."""
    loss_scale: Annotated[float, Field(gt=0)] | Literal["dynamic"] = Field(
        1024.0, description='a number above 0, or "dynamic"'
    )
    """Multiplies the loss, so that small gradients do not vanish in fp16. Other precisions ignore it."""

    # Fine-tuning and preprocessing

    pretrained: bool | Annotated[str, Field(min_length=1)] = Field(
        False, description="true, false, or the path of a run or a weights file in quotes"
    )
    """Start from the published weights of `arch`, or from a run or a weights file. They bring their own preprocessing,
    which the next five keys can overrule."""
    crop_pct: CropShare | None = Field(None, description="the crop's share of the resized picture, from 0.1 to 2")
    """The validation crop's share of the resized picture. Without pretrained weights it is 1 / 1.14."""
    interpolation: Interpolation | None = Field(None, description='"bilinear", "bicubic" or "random"')
    """The filter that resizes pictures, which is bilinear without pretrained weights. `"random"` trains with either
    one."""
    resize_mode: ResizeMode | None = Field(None, description='"crop", "squash" or "pad"')
    """How a picture becomes a square. Without pretrained weights it is cropped. `"squash"` and `"pad"` keep the whole
    of a long picture. On a multi-label store, `"squash"` is the default in place of `"crop"`."""
    mean: tuple[float, float, float] | None = Field(None, description="three numbers, such as [0.5, 0.5, 0.5]")
    """Subtracted from pixels that run from 0 to 1. Without pretrained weights it is ImageNet's."""
    std: tuple[Positive, Positive, Positive] | None = Field(
        None, description="three numbers above 0, such as [0.5, 0.5, 0.5]"
    )
    """Divides the pixels after `mean` is subtracted. Give both or neither."""
    freeze: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        (), description='"all-but-head", or a list of names and patterns, such as ["conv1", "layer[12]"]'
    )
    """The layers that are not to be trained."""
    head_lr_factor: float = Field(1.0, gt=0, description="a number above 0")
    """Multiplies the head's learning rate."""
    layer_decay: float = Field(1.0, gt=0, le=1, description="a number above 0, such as 0.75, or 1 for none")
    """Multiplies the learning rate once more for each layer below the head."""

    # Changes to the network

    blurpool: Blurpool = Field(False, description='true, false or "convs"')
    """Blur before strided convolutions and within max pools. `"convs"` leaves the pools alone."""
    init_bn0: bool = Field(True, description=_SWITCH)
    """Zero the last BatchNorm weight of each residual block, and draw Linear weights from N(0, 0.01²). This knows the
    blocks of torchvision's ResNet, ResNeXt, RegNet, MobileNet, MNASNet and EfficientNet, and never changes pretrained
    weights."""
    class_token_std: Positive | None = Field(None, description="a number above 0, such as 0.02")
    """Draw a transformer's class token from a normal distribution with this deviation, as DeiT does with 0.02. It never
    changes pretrained weights."""
    sync_bn: bool = Field(False, description=_SWITCH)
    """BatchNorm takes its statistics from the whole global batch, and not from each rank's part of it."""
    grad_checkpointing: bool = Field(False, description=_SWITCH)
    """Compute each block's activations again in the backward pass, which saves memory and costs time."""

    # Optimizer

    no_bn_wd: bool = Field(True, description=_SWITCH)
    """Do not decay BatchNorm's weights and biases."""
    no_bias_wd: bool = Field(False, description=_SWITCH)
    """Do not decay other biases, norms and embeddings."""
    no_decay: Literal["timm", "norms", "none"] | None = Field(None, description='"timm", "norms" or "none"')
    """Exempt exactly these from weight decay, in place of `no_bn_wd`, `no_bias_wd` and the model's own list. `"timm"`
    is parameters of one dimension, biases and the model's `no_weight_decay()`, as in timm, DeiT and ConvNeXt. `"norms"`
    is every normalisation layer, as with torchvision's `--norm-weight-decay 0`. With `"none"` everything decays."""
    optimizer: str = Field(
        "sgd",
        pattern=_OPTIMIZER,
        description=(
            '"sgd", "apex-sgd", "adamw", "lars", "muon", "lamb", "schedule-free-adamw", "torch:NAME", "timm:NAME" or '
            '"module:function"'
        ),
    )
    """Those without a colon are built in, and can run in a CUDA graph. LARS and Muon update weight matrices and
    convolutions, and leave the other parameters to SGD and AdamW respectively. Muon's step is scaled to AdamW's, so one
    rate serves both. LAMB always clips the whole gradient's norm at 1, as timm's does."""
    optimizer_options: dict[str, Any] = Field(
        {}, description="a table of the optimizer's own arguments, such as {betas = [0.9, 0.99]}"
    )
    """The arguments of an optimizer that is not built in."""
    momentum: float = Field(0.9, ge=0, lt=1, description=_FRACTION)
    """The momentum of a built-in optimizer, which is also AdamW's first beta."""
    max_momentum: float = Field(0.0, ge=0, lt=1, description=_FRACTION)
    """If above 0, the momentum at a learning rate of 0. It falls to `momentum` as the rate rises to its peak."""
    nesterov: bool = Field(False, description=_SWITCH)
    """Use Nesterov's momentum."""
    beta2: float = Field(0.999, ge=0, lt=1, description=_FRACTION)
    """The second beta of AdamW, Muon, LAMB and schedule-free AdamW."""
    eps: Positive | None = Field(None, description="a number above 0, such as 1e-8")
    """What those four add to the root of the second moment. Without it, LAMB adds 1e-6 and the others 1e-8."""
    lars_trust: float = Field(0.001, gt=0, description="a number above 0")
    """LARS's trust coefficient."""
    weight_decay: float = Field(1e-4, ge=0, lt=1, description=_FRACTION)
    """SGD and LARS add this times the weights to the gradient. AdamW and Muon shrink the weights by this times the
    learning rate."""
    decoupled_decay: bool = Field(False, description=_SWITCH)
    """Shrink the weights by `weight_decay` x rate / peak rate in each step instead, as MosaicML does."""
    clip_grad: float = Field(0.0, ge=0, description=f"the gradient's largest norm: {_OR_OFF}")
    """Scale the whole gradient down where its norm is larger than this."""
    ema: float = Field(0.0, ge=0, lt=1, description="the decay an update, below 1, such as 0.999, or 0 for none")
    """Keep a moving average of the weights, and validate and save it in their place."""
    ema_every: int = Field(1, ge=1, description="a whole number of steps from 1")
    """The steps between updates of the average, counted from each epoch's first step. `ema` is the decay of one
    update."""
    ema_warmup: Literal["ramp", "none", "copy", "power", "follow"] = Field(
        "ramp", description='"ramp", "none", "copy", "power" or "follow"'
    )
    """How the average forgets the initial weights. After `t` updates, `"ramp"` limits the decay to `(1 + t) / (10 +
    t)`, and `"power"` to `1 - (1 + t)^(-2/3)`, as timm's `--model-ema-warmup` does. `"copy"` starts from the weights
    after the first step, as timm does. `"follow"` copies the weights up to the first update after `warmup_epochs`, as
    torchvision does. `"none"` starts from the initial weights, as DeiT and ConvNeXt do."""

    # Learning rate

    lr_shape: RateShape = Field(
        "constant", description='"constant", "linear", "cosine", "polynomial", "step" or "triangular"'
    )
    """Multiplies each phase's `lr` over the whole run. It goes by epochs, so a change of batch does not bend it.
    `"triangular"` is `"linear"` with a default warm-up of half the run."""
    lr_at: Literal["step-end", "step-start", "epoch-start", "previous-epoch"] = Field(
        "step-end", description='"step-end", "step-start", "epoch-start" or "previous-epoch"'
    )
    """The point of the warm-up and `lr_shape` that gives a step its rate. With `"epoch-start"` the rate moves once an
    epoch, as in timm and torchvision. `"previous-epoch"` is the start of the epoch before, as in DeiT. `"step-start"`
    is timm's `--sched-on-updates`, and ConvNeXt's way."""
    warmup_epochs: float = Field(0.0, ge=0, description="a number that is 0 or more")
    """The length of a linear rise at the start. It may be a fraction."""
    warmup_start: float = Field(0.0, ge=0, description="a share of lr that is 0 or more, such as 0.01")
    """The share of `lr` at which the warm-up begins."""
    warmup_mode: Literal["prefix", "overlap", "inclusive", "constant"] = Field(
        "prefix", description='"prefix", "overlap", "inclusive" or "constant"'
    )
    """With `"prefix"` the decay begins where the warm-up ends. With `"overlap"` it begins with the run, and the warm-up
    hides its first part, as in timm. `"inclusive"` is a prefix that reaches `lr` one step sooner, as in ConvNeXt.
    `"constant"` is a prefix that stays at `warmup_start`."""
    decay_epochs: float = Field(0.0, ge=0, description="a number above 0, or 0 to decay from the warm-up on")
    """The rate stays at `lr` after the warm-up, and decays only in this many epochs at the end. That decay moves at
    every step, and is linear unless `lr_shape` is `"cosine"` or `"polynomial"`."""
    cooldown_epochs: float = Field(0.0, ge=0, description="a number that is 0 or more")
    """The decay ends this long before the run does, and the rate then stays at `lr_floor`. Unlike timm's, these epochs
    are part of the phases'."""
    lr_floor: float = Field(0.0, ge=0, le=1, description="a share of lr, from 0 to 1")
    """The share of `lr` at which a decay ends."""
    lr_power: float = Field(2.0, gt=0, le=100, description="a number above 0 and at most 100")
    """The power of `lr_shape = "polynomial"`."""
    lr_steps: tuple[Annotated[float, Field(gt=0)], ...] = Field((), description="a list of epochs, such as [30, 60]")
    """The epochs at which `lr_shape = "step"` drops."""
    lr_step_factor: float = Field(0.1, gt=0, le=1, description="a number above 0 and at most 1")
    """The factor of each of those drops."""

    # Loss

    loss: Literal["cross-entropy", "bce"] = Field("cross-entropy", description='"cross-entropy" or "bce"')
    """Cross-entropy over the classes, or binary cross-entropy for each class. A multi-label store always gets BCE."""
    bce_reduction: Literal["sum", "mean"] = Field("sum", description='"sum" or "mean"')
    """How BCE combines the classes. With the sum, the rates of cross-entropy carry over. timm and DeiT take the
    mean."""
    bce_threshold: Annotated[float, Field(ge=0, lt=1)] | None = Field(None, description=_FRACTION)
    """After mixing and smoothing, BCE's targets above this become 1, and the others 0."""
    bce_bias: bool = Field(True, description=_SWITCH)
    """With BCE, start a new head's bias at -log(classes), or on a multi-label store at the logit of each class's
    frequency. timm and DeiT do not."""
    class_weights: Literal["none", "balanced"] | tuple[Rate, ...] = Field(
        "none", description='"none", "balanced", or a list with a number for each class'
    )
    """Multiplies each image's loss by the weight of its class. A list is in the order of the labels, and `"balanced"`
    gives every class the same total. On a multi-label store, it multiplies each class's term of the loss."""
    objective: str = Field("", pattern=_CODE, description=_CODE_IN_WORDS)
    """A loss of your own, in place of all the other keys of this section."""
    objective_options: dict[str, Any] = Field(
        {}, description="a table of the objective's own arguments, such as {gamma = 2.0}"
    )
    """Keyword arguments for `objective`. A class gets them when it is made, and a function with each call."""
    teacher: str = Field("", description='a run, a file, "timm:NAME" or "hf:NAME" in quotes, or "" for none')
    """Distil from this network, which must know all of the run's classes. It sees the same augmented images with its
    own normalisation, and at its own size if its weights give one."""
    teacher_resize: bool = Field(True, description=_SWITCH)
    """`false` gives the teacher the student's size, which is faster if that is smaller, and less accurate."""
    teacher_arch: str = Field("", description="the teacher's network in quotes, for a file that does not name it")
    """The teacher's network, if its file does not name it or it is a `module:function`."""
    distill_weight: float = Field(0.5, gt=0, le=1, description="the teacher's share of the loss, above 0 and at most 1")
    """The share of the loss that is the KL divergence from the teacher. The rest is the loss on the labels."""
    distill_temperature: float = Field(1.0, gt=0, description="a number above 0")
    """Divides both networks' logits. The divergence is multiplied by its square."""
    label_smoothing: float = Field(0.0, ge=0, lt=1, description=_FRACTION)
    """The share of each target that is spread over all classes. On a multi-label store, a class's targets move this far
    towards its frequency."""

    # Augmentation

    mixup: float = Field(0.0, ge=0, le=100, description="the Beta distribution's alpha, such as 0.2, or 0 for none")
    """Blend pairs of images, and their labels, within each rank's batch."""
    cutmix: float = Field(0.0, ge=0, le=100, description="the Beta distribution's alpha, such as 1, or 0 for none")
    """Paste a box of one image into another within each rank's batch, and mix their labels."""
    mix_switch: float = Field(0.5, ge=0, le=1, description="the share of batches that get cutmix, from 0 to 1")
    """Chooses between mixup and cutmix where both are on."""
    mix_prob: float = Field(1.0, ge=0, le=1, description="the share of batches that are mixed, from 0 to 1")
    """The chance that a rank's batch is mixed. The others get neither mixup nor cutmix."""
    mix_off_epoch: int = Field(0, ge=0, description="a whole number of epochs, or 0 to mix to the end")
    """Mixup and cutmix end after this many epochs."""
    auto_augment: str = Field("", description='"ta_wide", "3a", a string like "rand-m9-mstd0.5-inc1", or "" for none')
    """timm's RandAugment by its own string, torchvision's TrivialAugmentWide (`"ta_wide"`), or DeiT III's 3-Augment
    (`"3a"`). `color_jitter` still applies, although timm turns it off beside RandAugment."""
    randaugment: int = Field(0, ge=0, le=30, description="a whole magnitude up to 30, such as 9, or 0 for none")
    """The magnitude of torchvision's RandAugment. timm's scale ends at 10, so its `m9` is 27 here, and timm applies
    each of its operations only half of the time."""
    randaugment_ops: int = Field(2, ge=1, le=16, description="a whole number from 1 to 16")
    """The number of RandAugment's operations for each image."""
    flip: Flip = Field("random", description='"random", "alternating" or "none"')
    """How training images are mirrored. `"alternating"` mirrors each image in every other epoch."""
    augment: str = Field("", pattern=_CODE, description=_CODE_IN_WORDS)
    """An augmentation of your own, which runs on the device before mixup or cutmix."""
    augment_pixels: bool = Field(False, description=_SWITCH)
    """`augment` gets and returns float32 pixels from 0 to 1, as colour transforms need, in place of normalised
    images."""
    crop_ratio: tuple[AspectRatio, AspectRatio] = Field(
        (3 / 4, 4 / 3), description="two numbers from 0.01 to 100 as [least, greatest], such as [0.75, 1.33]"
    )
    """The range of a training crop's width over its height."""
    color_jitter: float = Field(0.0, ge=0, le=1, description="a strength up to 1, such as 0.4, or 0 for none")
    """How far brightness, contrast and saturation may change."""
    random_erasing: float = Field(0.0, ge=0, le=1, description="the share of images that get it, from 0 to 1")
    """Erase a random box in some of the images."""
    erasing_mode: ErasingMode = Field("const", description='"const", "rand" or "pixel"')
    """What fills the box in the normalised image, by timm's names: zeros, one colour from a normal distribution, or
    such noise in each pixel."""
    erasing_count: int = Field(1, ge=1, le=8, description="a whole number from 1 to 8")
    """An erased image gets from 1 to this many boxes, as with timm's `--recount`. They share the area of one."""

    # Data

    classes: tuple[str, ...] = Field((), description="a list of class names, or the path of a file that lists them")
    """Train and validate on only these classes, labelled from 0 in this order. Each line of a file begins with a name,
    in double quotes if it has spaces. A path in a recipe file is relative to that file."""
    fraction: float = Field(1.0, gt=0, le=1, description="the share of each class to train on, above 0 and at most 1")
    """Train on a part of each class. The seed does not change which, and a smaller fraction lies within a larger
    one."""
    holdout: float = Field(
        0.0, ge=0, lt=1, description="the share of each class to validate on, below 1, such as 0.1, or 0 for none"
    )
    """Keep about this share of each class's training images out of training, and score on them in place of the
    validation split."""
    sampling: Literal["shuffle", "balanced"] = Field("shuffle", description='"shuffle" or "balanced"')
    """`"balanced"` draws each class equally often, in an epoch of the same length. A multi-label store refuses it."""
    repeats: int = Field(1, ge=1, le=64, description="a whole number from 1 to 64")
    """Repeated augmentation: an epoch shows a part of the images this many times each, on neighbouring ranks. As in
    timm, DeiT and torchvision, its length is then rounded down to a multiple of 256 images."""
    drop_last: bool = Field(False, description=_SWITCH)
    """Leave out each epoch's last step if it is short of images, as timm, DeiT and ConvNeXt do. Otherwise it is filled
    up."""

    # Callbacks, validation and stopping

    callbacks: tuple[Annotated[str, Field(pattern=_CODE, min_length=1)], ...] = Field(
        (), description='a list of your callbacks, such as ["mine:Watch"]'
    )
    """Code of your own that is told of the run's progress."""
    patience: int = Field(
        0, ge=0, description="the number of validations without gain that ends the run, or 0 for none"
    )
    """Finish after this many validations in a row without a better top-1, or mAP on a multi-label store."""
    flip_average: bool = Field(False, description=_SWITCH)
    """Average each image's outputs with those of its mirror image. Every table and report then says so."""
    val_every: int = Field(1, ge=1, description="a whole number of epochs from 1")
    """The epochs between validations. The last epoch is always validated."""
    stop_at: str = Field(
        "",
        pattern=r"^((top[15]|mean_ap|f1)=(100|[1-9][0-9]?(\.[0-9]+)?))?$",
        description='a target in percent, such as "top5=93", "top1=75.9" or "mean_ap=80", or "" for none',
    )
    """Finish at the first validation that reaches this accuracy."""

    phases: tuple[Phase, ...]

    @field_validator("lr_steps", "class_weights", "classes", "mean", "std", "crop_ratio", mode="before")
    @classmethod
    def _as_tuple(cls, value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    @field_validator("callbacks", "freeze", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        # The layers of an nn.Sequential are named by number.
        return tuple(str(each) if type(each) is int else each for each in (value if type(value) is list else [value]))

    @field_validator("arch_options", "optimizer_options", "objective_options")
    @classmethod
    def _can_be_saved(cls, table: dict[str, Any]) -> dict[str, Any]:
        """A run keeps its recipe as TOML and its weights' description as JSON, and compares them when it resumes."""
        try:
            if json.loads(json.dumps(tomllib.loads(tomli_w.dumps(table)))) == table:
                return table
        except TypeError:
            pass
        raise ValueError("not only numbers, text, true and false, in lists and tables")

    @property
    def epochs(self) -> int:
        return sum(phase.epochs for phase in self.phases)

    @property
    def warmup_length(self) -> float:
        """In epochs."""
        return self.warmup_epochs or (self.epochs / 2 if self.lr_shape == "triangular" else 0.0)

    @property
    def decay_begins(self) -> float:
        """The epochs before the decay of a recipe that has `decay_epochs`."""
        return round(self.epochs - self.cooldown_epochs - self.decay_epochs, 6)

    @property
    def idle_epochs(self) -> int:
        """The epochs that `lr_at` keeps at the rate at which the warm-up starts."""
        return {"epoch-start": 1, "previous-epoch": 2}.get(self.lr_at, 0) if self.warmup_length else 0

    @property
    def cost(self) -> float:
        """The pixels that training sees, in epochs at 224 x 224."""
        return sum((size / REFERENCE_SIZE) ** 2 for phase in self.phases for size in phase.sizes())

    @property
    def peak_rate(self) -> float:
        return max(rate for phase in self.phases for rate in phase.lr)

    def user_code(self) -> list[tuple[str, str]]:
        """Return each key that names code of the user's, with its `module:function`."""
        named = [(key, getattr(self, key)) for key in ("arch", "objective", "optimizer", "augment", "teacher_arch")]
        return [
            (key, name) for key, name in named + [("callbacks", each) for each in self.callbacks] if is_reference(name)
        ]

    def input_sizes(self) -> list[int]:
        """Every square size that the network is given."""
        return sorted({size for phase in self.phases for size in (*phase.sizes(), phase.val_size)})

    def stored_sizes(self) -> dict[str, set[StoredSize]]:
        """The sizes that this recipe reads from each split."""
        return {
            "train": {phase.source for phase in self.phases},
            "val": {phase.val_source for phase in self.phases},
        }


PHASE_KEYS = [key for key in Phase.model_fields if key != "start_size"]
TOP_KEYS = [key for key in RecipeKeys.model_fields if key != "phases"]
TABLE_KEYS = ("arch_options", "optimizer_options", "objective_options")
# What these keys follow until a recipe sets them, in the order in which they are filled.
FOLLOWS = {"source": "size", "val_size": "size", "val_source": "source"}
