"""What makes training faster on a CPU: reusing freed memory, and bf16 where the processor has it."""

import copy
import ctypes
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from fastimagenet.distributed.world import World, best_seconds, seconds_for
from fastimagenet.models.layers import cast_network, logits_of
from fastimagenet.recipe import Recipe

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_USUAL_MMAP_THRESHOLD = 32 << 20  # the most that glibc raises it to by itself
# A pass has to be this many times as fast in bf16, since the step then also copies to and from master weights. It also
# has to save more time than a clock's noise could, or two equal runs of a tiny network might choose differently.
LEAST_BF16_GAIN = 1.25
LEAST_SECONDS_SAVED = 0.01
TRIAL_IMAGES = 32

log = logging.getLogger(__name__)


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Stop glibc from returning each step's activations to the system, which has to clear every page again."""
    libc = ctypes.CDLL(None)
    if device.type != "cpu" or not hasattr(libc, "malloc_trim"):
        yield
        return
    for threshold in (_USUAL_MMAP_THRESHOLD, 1 << 30):  # older versions refuse the second
        libc.mallopt(_M_MMAP_THRESHOLD, threshold)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL_MMAP_THRESHOLD)
        libc.malloc_trim(0)


def dtype_on_cpu(network: nn.Module, recipe: Recipe, world: World, earlier: torch.dtype | None) -> torch.dtype:
    """Return bf16 or fp32 for a half-precision recipe. A resumed run keeps its `earlier` one, and so its result."""
    if not all(world.from_each(has_native_bf16)):
        dtype = torch.float32
        reason = "this processor has no half precision"
    elif earlier in (torch.float32, torch.bfloat16):
        dtype = earlier
        reason = "the run began so"
    else:
        full, half = (_seconds_a_pass(network, recipe, world, each) for each in (torch.float32, torch.bfloat16))
        dtype = torch.bfloat16 if LEAST_BF16_GAIN * half + LEAST_SECONDS_SAVED < full < math.inf else torch.float32
        reason = f"a pass in bf16 is {full / half:.1f} times as fast here" if half < math.inf else "bf16 fails here"
    name = "bf16" if dtype == torch.bfloat16 else "fp32"
    log.info("Running in %s, since %s. --half-on-cpu insists on %s.", name, reason, recipe.precision)
    assert dtype
    return dtype


def has_native_bf16() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _seconds_a_pass(network: nn.Module, recipe: Recipe, world: World, dtype: torch.dtype) -> float:
    """Time a copy of `network` on the phase that has the most pixels."""
    phase = max(recipe.phases, key=lambda each: each.epochs * each.size**2)
    images = torch.randn(min(phase.batch, TRIAL_IMAGES), phase.size, phase.size, 3, dtype=dtype).movedim(3, 1)

    def take_pass() -> None:
        logits_of(trial(images)).float().logsumexp(1).mean().backward()

    try:
        trial = cast_network(copy.deepcopy(network), world.device, dtype)
        failed = False
        take_pass()
    # A layer may have no bf16 kernel. Any other error comes again in the preflight, which explains it.
    except Exception:
        failed = True
    return math.inf if world.greatest(float(failed)) else best_seconds(partial(seconds_for, take_pass, world), world)
