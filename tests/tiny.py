"""Networks small enough for tests, reached as `arch = "tiny:resnet"`.

They have no ReLU: where rounding moves an input across its kink, two equal runs part by far more than rounding.
"""

import itertools
import os
import random
import signal
import time
import traceback

import numpy as np
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from fastimagenet.diagnostics import run_warnings
from fastimagenet.training import trainer


def resnet(num_classes, dropout=0.2):
    downsample = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
    block = BasicBlock(8, 16, 2, downsample)
    block.relu = nn.SiLU()
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1, bias=False),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        block,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(16, num_classes),
    )


def wide(num_classes):
    """Over DDP's first bucket of 1 MB, so that a compiled graph is split as ResNet-50's is."""
    stem = (nn.Conv2d(3, 64, 3, 4, 1, bias=False), nn.BatchNorm2d(64), nn.SiLU())
    head = (nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(512, num_classes))
    return nn.Sequential(*stem, nn.Conv2d(64, 512, 3, 2, 1, bias=False), *head)


def deep(num_classes):
    """Four buckets of 1 MB in half precision, for little work on 16 pixels."""
    layers = (nn.Conv2d(768, 768, 1, bias=False) for _ in range(4))
    return nn.Sequential(nn.Conv2d(3, 768, 1, 16), *layers, nn.Flatten(), nn.Linear(768, num_classes))


def stock(num_classes):
    """The first stage of torchvision's ResNet, which the fused kernels can run. It has ReLUs."""
    network = ResNet(BasicBlock, [1, 1, 1, 1])
    network.layer2, network.layer3, network.layer4 = nn.Sequential(), nn.Sequential(), nn.Sequential()
    network.fc = nn.Linear(64, num_classes)
    return network


def bottlenecks(num_classes):
    """Two blocks of ResNet-50, whose ends are folded from 128 pixels a batch on."""
    network = ResNet(Bottleneck, [2, 1, 1, 1])
    network.layer2, network.layer3, network.layer4 = nn.Sequential(), nn.Sequential(), nn.Sequential()
    network.fc = nn.Linear(256, num_classes)
    return network


def five_layers(num_classes):
    """Learns Imagenette in a minute on one core. It has ReLUs."""
    layers = []
    for inputs, outputs, stride in ((3, 24, 2), (24, 48, 2), (48, 48, 1), (48, 96, 2), (96, 96, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, num_classes))


def dropping(num_classes, drop_path=0.0):
    return resnet(num_classes, drop_path)


def without_dropout(num_classes):
    return resnet(num_classes, dropout=0.0)


def _training_in_earnest(module):
    """Whether this is a pass of the run itself, and not of its preflight, whose number of passes varies."""
    return module.training and any(
        frame.f_globals["__name__"] == trainer.__name__ and frame.f_code.co_name == "_train"
        for frame, _ in traceback.walk_stack(None)
    )


def unhurried(num_classes):
    """`resnet`, which after its first 14 training passes crawls for as long as the file $GATE exists."""
    network, passes = resnet(num_classes), itertools.count()

    def dawdle(module, _):
        if _training_in_earnest(module) and next(passes) > 14 and os.path.exists(os.environ.get("GATE", "")):
            time.sleep(0.3)

    network.register_forward_pre_hook(dawdle)
    return network


def troubled(num_classes):
    """`resnet`, with the trouble that $TROUBLE names: `what:rank:from which training pass` (or image size)."""
    network = resnet(num_classes)
    if "TROUBLE" in os.environ:
        what, rank, start = os.environ["TROUBLE"].split(":")
        passes = itertools.count()

        def strike(module, inputs):
            if not module.training or os.environ.get("RANK", "0") != rank:
                return None
            if what == "memory":
                torch.empty(1 << 60 if inputs[0].shape[-1] >= int(start) else 0)
            number = next(passes) if _training_in_earnest(module) else -1
            if what == "kill" and number == int(start):
                os.kill(os.getpid(), signal.SIGKILL)
            if what in ("SIGTERM", "SIGUSR1") and number == int(start):
                os.kill(os.getpid(), signal.Signals[what])
            if what == "hang" and number == int(start):
                time.sleep(600)
            if (what == "nan" and number >= int(start)) or (what == "one nan" and number == int(start)):
                return inputs[0] * float("nan")
            return None

        network.register_forward_pre_hook(strike)
    return network


def paced(num_classes):
    """`resnet`, whose passes take the seconds in $PACE: one figure, or one for each rank."""
    network, seconds = resnet(num_classes), os.environ["PACE"].split(",")
    network.register_forward_pre_hook(
        lambda *_: time.sleep(float(seconds[int(os.environ.get("RANK", 0)) % len(seconds)]))
    )
    return network


class Neuron(nn.Module):
    """Integrates and fires, and keeps its potential until `reset()`, as SpikingJelly's neurons do."""

    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.potential = 0.0

    def forward(self, current):
        self.potential = self.potential + current
        soft = torch.sigmoid(4 * (self.potential - 1))
        spike = (self.potential >= 1).to(soft.dtype) + soft - soft.detach()
        self.potential = self.potential * (1 - spike)
        return spike


class Spiking(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layers = resnet(num_classes)
        self.layers[2] = Neuron()

    def forward(self, images):
        return sum(self.layers(images) for _ in range(2)) / 2


_PASSES = [0]


class Habit(nn.Module):
    """Does on the host, in each training pass, what $HABIT names. No graph can repeat that."""

    def __init__(self):
        super().__init__()
        self.passes = 0
        self.chance, self.table = np.random.default_rng(0), torch.zeros(())
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)

    def forward(self, features):
        match os.environ["HABIT"] if self.training else None:
            case "count":
                self.passes += 1
            case "rebind":
                self.level = 0.9 * self.level + features.detach().mean()
            case "draw":
                random.random()
            case "draw alone":
                self.chance.random()
            case "count globally":
                _PASSES[0] += 1
            case "cache" if self.table.shape != features.shape:
                self.table = torch.zeros_like(features, requires_grad=False)
            case "average":
                self.level.lerp_(features.detach().mean(), 0.1)
                self.unsaved.lerp_(features.detach().mean(), 0.1)
                return features - self.level * self.unsaved
            case "read":
                features.sum().item()
            case "synchronize":
                torch.cuda.synchronize()
            case "spoil" if torch.cuda.is_current_stream_capturing():
                import null_gpu

                null_gpu.spoil_context(at_next_graph_launch=True)
        return features


def habitual(num_classes):
    return resnet(num_classes).append(Habit())


def one_size(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, num_classes))


def always_1000(num_classes):
    return resnet(1000)


def never_wide(num_classes):
    def check(_, inputs):
        assert inputs[0].shape[3] <= inputs[0].shape[2], "too wide"

    network = resnet(num_classes)
    network.register_forward_pre_hook(check)
    return network


def impatient(num_classes):
    """`paced`, in a process that judges slowness by every logged step."""
    run_warnings.WINDOW_SECONDS = 0
    return paced(num_classes)
