"""Small networks, which two cores train in minutes."""

from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet


def small_resnet(num_classes: int) -> nn.Module:
    """A ResNet of 9 layers and 80,000 weights."""
    stem = [*_convolution(3, 16, 3), nn.ReLU(True), *_convolution(16, 16, 3), nn.ReLU(True)]
    blocks = [BasicBlock(width, 2 * width, 2, nn.Sequential(*_convolution(width, 2 * width, 1))) for width in (16, 32)]
    return nn.Sequential(*stem, BasicBlock(16, 16), *blocks, *_head(64, num_classes))


def small_bottleneck(num_classes: int) -> nn.Module:
    """ResNet-50's stem and kind of block, with 40,000 weights."""
    stem = [*_convolution(3, 32, 7), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    blocks = [Bottleneck(width, width // 2, 2, nn.Sequential(*_convolution(width, 2 * width, 1))) for width in (32, 64)]
    return nn.Sequential(*stem, Bottleneck(32, 8), *blocks, *_head(128, num_classes))


def short_resnet50(num_classes: int) -> nn.Module:
    """Two blocks from each of the first three stages of torchvision's ResNet-50, which our own kernels can run."""
    network = ResNet(Bottleneck, [2, 2, 2, 1])
    network.layer4, network.fc = nn.Sequential(), nn.Linear(1024, num_classes)
    return network


def _convolution(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, 2, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def _head(features: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes)]
