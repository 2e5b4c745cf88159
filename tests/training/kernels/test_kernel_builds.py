"""Triton compiles every ResNet kernel as a real step launches it. `make test-oldest-triton` runs this too."""

import json
import re
import sys

import null_gpu
import pytest
from support import run

from benchmarks.harness import COPY_LIMIT

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.lengthy,
    pytest.mark.skipif(bool(null_gpu.unavailable()), reason=str(null_gpu.unavailable())),
]

# Prints the kernels that compiling ahead has missed.
PROGRAM = """
import json, os, sys, triton
from benchmarks.step import step_for
from fastimagenet.distributed.world import join_world
from fastimagenet.recipe import load_recipe, plan_epochs
from fastimagenet.training.kernels.resnet import compiling_ahead
from fastimagenet.training.step.paths import StepPath
from fastimagenet.training.preflight import shapes_of
from fastimagenet.training.data import shards_of

with join_world("cuda") as world:
    step, late = step_for(load_recipe(sys.argv[1], ["ranks=1"]), world), []
    epochs = plan_epochs(step.recipe, 1000)
    shapes = list(shapes_of(epochs, {each.phase: shards_of(0, 1, 1, each.phase.batch) for each in epochs}).values())
    ends = [(each.batch, each.size) for each in (shapes[0], shapes[-1])]
    with compiling_ahead(step.network, step.dtype, ["folded", "fused"], ends):
        pass
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: late.append(fn.name)
    for kernels in ("folded", "fused"):
        step.use(StepPath(kernels))
        for shape in shapes:
            shape.dry_run(step)
print(json.dumps(late), flush=True)
os._exit(0)  # autograd's thread may still be freeing the last graph, and aborts if Python shuts down meanwhile
"""
SHARED_BYTES = {(8, 6): 101_376, (9, 0): 232_448}  # that a program may have
MOST_SPILLED_BYTES = 32


@pytest.mark.parametrize(
    ("recipe", "capability", "late"),
    [("fast-resnet50", (9, 0), ["_muon_direction", "_muon_step"]), ("dawn-1-machine", (8, 6), [])],
    ids=["H100", "A10"],
)
def test_they_are_compiled_ahead_fit_the_gpu_and_use_its_tensor_cores(tmp_path, recipe, capability, late):
    environment = null_gpu.environment(capability=capability, copy_limit=COPY_LIMIT) | {"TRITON_CACHE_DIR": tmp_path}
    assert run(sys.executable, "-c", PROGRAM, recipe, env=environment).json() == late
    binaries = sorted(tmp_path.glob("*/*.cubin"))
    assert {path.stem for path in binaries} >= {"_product", "_input_matrices", "_norm_relu_pool", "_normalise", "_pool"}
    for path in binaries:
        usage = run(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path).ok().out
        assert json.loads(path.with_suffix(".json").read_text())["shared"] <= SHARED_BYTES[capability], path.stem
        if capability == (9, 0):
            assert int(re.search(r"STACK:(\d+)", usage)[1]) <= MOST_SPILLED_BYTES, usage
        if path.stem in ("_product", "_sum_over_rows"):
            code = path.with_suffix(".ptx").read_text()
            assert ("wgmma" if capability == (9, 0) else "mma.sync") in code
            assert "cp.async" in code  # the loop's loads run ahead of its products
