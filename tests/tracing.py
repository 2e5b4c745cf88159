"""A stand-in for CUDA graphs on the CPU. `make_fx` freezes Python numbers and tensors' addresses as a capture does."""

import torch
from torch.fx import Interpreter
from torch.fx.experimental.proxy_tensor import make_fx

from fastimagenet.training.preflight import StepShape
from fastimagenet.training.step import graphs


class Replay(Interpreter):
    def call_function(self, target, args, kwargs):
        result = super().call_function(target, args, kwargs)
        if getattr(target, "namespace", None) == "c10d":  # waiting for a collective is no operation, and is not traced
            result[-1].wait()
        return result


class TracedPool:
    def __init__(self, device):
        pass

    @staticmethod
    def works_on(device):
        return True

    def record(self, work):
        replay = Replay(make_fx(lambda: work())())
        return torch.no_grad()(replay.run)

    def close(self):
        pass

    def keep_alive(self, tensors):
        pass

    def mark(self):
        pass

    def seconds_to_mark(self, since):
        return 0.0


def trace_in_place_of_capturing(change=setattr, pool=TracedPool, captured_seconds=0.5, pass_seconds=None):
    """A trace is no faster than the plain step, so the clock is staged too."""
    change(graphs, "GraphPool", pool)
    change(StepShape, "seconds_a_step", lambda _, step: captured_seconds if step.path.captured else 1.0)
    by_kernels = {"torch": 0.4, "fused": 0.3, "folded": 0.2} | (pass_seconds or {})
    change(StepShape, "seconds_for_passes", lambda _, step: by_kernels[step.path.kernels])
