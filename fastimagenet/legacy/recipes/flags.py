"""The 2018 flags that change the trained model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flags:
    """The 2018 flags that decide the recipe. Where it matters whether a flag was given, its default is None."""

    arch: str | None = None
    pretrained: bool = False
    fp16: bool = False
    loss_scale: float | None = None
    init_bn0: bool = False
    no_bn_wd: bool = False
    momentum: float = 0.9
    weight_decay: float = 1e-4

    # The schedule, as the later scripts took it
    phases: str | None = None

    # The schedule, as the earlier ones did
    epochs: int | None = None
    lr: float | None = None
    lr_sched: str | None = None
    resize_sched: str | None = None
    batch_size: str | None = None
    batch_sched: str | None = None
    lr_linear_scale: bool | None = None
    val_ar: bool | None = None
    use_352_folder: bool | None = None
