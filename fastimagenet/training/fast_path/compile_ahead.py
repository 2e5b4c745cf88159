"""Compiling Triton's kernels in threads, side by side and while the run does other work."""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch

from fastimagenet.distributed.ranks import cpus_per_rank
from fastimagenet.training.options import Kernels
from fastimagenet.training.shapes import Shape
from fastimagenet.training.step.fused.launching import take_compile_jobs
from fastimagenet.training.step.fused.resnet import fused_features, kernels_for
from fastimagenet.training.step.step import Step


@contextmanager
def compiling_ahead(step: Step, kinds: Sequence[Kernels], shapes: Sequence[Shape]) -> Iterator[None]:
    """Within this, compile what those `kinds` of kernels launch for `shapes`. It waits for them at its end.

    Whatever fails here fails again at its first launch, which reports it.
    """

    def compile_one(job: Callable[[], object]) -> None:
        with torch.cuda.device(step.world.device):
            job()

    threads = ThreadPoolExecutor(cpus_per_rank(), "fastimagenet-compile")
    try:
        if step.world.device.type == "cuda":
            with suppress(Exception):
                _launch_on_meta(step, kinds, shapes)
            for job in take_compile_jobs():
                threads.submit(compile_one, job)
        yield
        threads.shutdown()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _launch_on_meta(step: Step, kinds: Sequence[Kernels], shapes: Sequence[Shape]) -> None:
    tensors = (*step.network.parameters(), *step.network.buffers())
    stand_ins = {id(each): torch.empty_like(each, device="meta").requires_grad_(each.requires_grad) for each in tensors}
    network, kernels = copy.deepcopy(step.network, stand_ins), kernels_for(torch.device("meta"))
    for kind in kinds:
        for shape in shapes if kind == "folded" else shapes[:1]:  # which blocks are folded depends on the shape
            images = torch.empty(shape.shards[-1].images, shape.size, shape.size, 3, dtype=step.dtype, device="meta")
            features = fused_features(kernels, network, images.movedim(3, 1), folded=kind == "folded")
            features.backward(features.detach())
