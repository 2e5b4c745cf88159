"""A classifier for the backbones of transformers whose families have none, such as DINOv3."""

from typing import Any

import torch
from torch import nn


class Pooled(nn.Module):
    def __init__(self, backbone: Any, width: int, classes: int) -> None:
        super().__init__()
        self.config, self.backbone, self.classifier = backbone.config, backbone, nn.Linear(width, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.backbone(images))


@torch.no_grad()
def pooled_width(model: Any, size: int) -> int:
    """Return the length of the model's pooled output, or 0 if it has none or needs more than a picture."""
    if model.main_input_name != "pixel_values" or hasattr(model.config, "vision_config"):
        return 0
    was_training = model.training
    pooled = model.eval()(torch.zeros(1, 3, size, size)).get("pooler_output")
    model.train(was_training)
    return 0 if pooled is None else pooled.numel()
