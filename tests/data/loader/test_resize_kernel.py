"""The Triton kernel that goes from stored bytes to a normalised batch."""

import os
import re
import sys

import pytest
from support import run

triton = pytest.importorskip("triton")


def interpreted(call):
    program = f"import conftest; from data.loader.kernel_cases import *; {call}"
    run(sys.executable, "-c", program, env=os.environ | {"TRITON_INTERPRET": "1"}).ok()


@pytest.mark.lengthy
def test_it_agrees_with_the_cpu_in_tritons_interpreter():
    interpreted("matches_the_cpu('cpu', 16)")


@pytest.mark.gpu
def test_it_agrees_with_the_cpu_on_a_gpu():
    from data.loader.kernel_cases import matches_the_cpu

    matches_the_cpu("cuda", 100)


@pytest.mark.lengthy
def test_it_agrees_with_pillow_in_tritons_interpreter(stores):
    interpreted(f"matches_pillow('cpu', 12); passes_the_check('cpu', {str(stores['blocks'])!r})")


@pytest.mark.gpu
def test_it_agrees_with_pillow_on_a_gpu():
    from data.loader.kernel_cases import matches_pillow

    matches_pillow("cuda", 200)


@pytest.mark.lengthy
def test_no_table_makes_it_read_out_of_bounds():
    interpreted("stays_in_bounds(48)")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("in_blocks", "out"), [(True, "bf16"), (True, "fp16"), (True, "u8"), (False, "bf16")])
def test_it_compiles_without_spills(tmp_path, capability, in_blocks, out):
    from triton.backends.compiler import GPUTarget

    from fastimagenet.data.loader.resize_triton import PIXELS, resize_kernel

    types = ["*u8", "i64", "*fp64", "*fp32", f"*{out}", "i32", "i32", "constexpr", "constexpr"]
    signature, constants = (
        dict(zip(resize_kernel.arg_names, types, strict=True)),
        {"IN_BLOCKS": in_blocks, "PIXELS": PIXELS},
    )
    if out == "u8":
        signature["affine"], constants["affine"] = "constexpr", None
    compiled = triton.compile(
        triton.compiler.ASTSource(resize_kernel, signature, constants), GPUTarget("cuda", capability, 32)
    )
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = run(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin").ok().out
    assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], usage
