"""The network's number format, and the loss scale that keeps fp16 gradients in range."""

import torch

from fastimagenet.errors import UserError
from fastimagenet.models.layers import DTYPES

DYNAMIC_START = 2.0**16
DYNAMIC_GROWTH_STEPS = 2000
# Each skipped step adds 1 to the strain, and each good one takes RELIEF off. So the limit is reached after 30
# skips in a row, more than a dynamic scale needs to fall to 1, or when over a fifth of the steps keep skipping.
STRAIN_LIMIT = 30
RELIEF = 0.25


def dtype_for(precision: str, device: torch.device) -> torch.dtype:
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Use --set precision=fp16.")
    return DTYPES[precision]


class LossScale:
    """The scale, and a count of the steps that overflowed. It all stays on the device, so no step waits for it."""

    def __init__(self, setting: float | str, dtype: torch.dtype, device: torch.device) -> None:
        self.scales = dtype == torch.float16  # the other formats have the range of fp32
        self.dynamic = self.scales and setting == "dynamic"
        start = DYNAMIC_START if self.dynamic else float(setting) if self.scales else 1.0
        self._all = torch.tensor([start, 0, 0, 0, 0], dtype=torch.float32, device=device)
        self.value, self.skipped, self.skipped_before, self.strain, self._good_run = self._all.unbind()

    def update(self, overflowed: torch.Tensor, unless: torch.Tensor) -> None:
        before = self._all.clone()
        self.skipped += overflowed
        # Once at the limit it stays there, since it is only read now and then.
        relieved = (self.strain - RELIEF * (self.strain < STRAIN_LIMIT)).clamp_(min=0)
        self.strain.copy_(torch.where(overflowed, self.strain + 1, relieved))
        if self.dynamic:
            self._good_run.add_(1).masked_fill_(overflowed, 0)
            grow = self._good_run >= DYNAMIC_GROWTH_STEPS
            self._good_run.masked_fill_(grow, 0)
            self.value.mul_(torch.where(overflowed, 0.5, torch.where(grow, 2.0, 1.0))).clamp_(1, 2.0**24)
        torch.where(unless, before, self._all, out=self._all)

    def end_epoch(self) -> int:
        """How many steps were skipped since the last call."""
        skipped = int(self.skipped - self.skipped_before)
        self.skipped_before.copy_(self.skipped)
        return skipped

    def state(self) -> dict[str, torch.Tensor]:
        """Live tensors. A static scale is the recipe's, and so is not among them."""
        counts = {"skipped": self.skipped, "skipped_before": self.skipped_before, "strain": self.strain}
        return counts | {"value": self.value, "good_run": self._good_run} if self.dynamic else counts

    def advice(self) -> str:
        if self.scales and not self.dynamic:
            return "--set loss_scale=dynamic, --set precision=bf16 or a lower lr"
        return "--set precision=bf16 or a lower lr" if self.scales else "a lower lr or a longer warm-up"
