"""The network of the run beside this file, whose record has a digest of these bytes."""

from torch import nn


def build(num_classes):
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten(), nn.Linear(16, num_classes))
