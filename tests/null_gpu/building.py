"""Builds the library, and gives a child process the environment that loads it."""

import functools
import hashlib
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
LIBRARY = "libcuda.so.1"  # under the driver's name, so that it also answers those who open the driver themselves

STOOD_IN_FOR = re.compile(r"__cuda|cuda[A-Z]|cu(?!File)[A-Z]|cudnn|cublas|nccl")
DOES_WORK = {
    "cublas": re.compile(r"cublas(?!Lt|Create|Destroy|Get|Set)"),
    "cudnn": re.compile(r"cudnn(?!Get|Find).*(Forward|Backward)"),
}


def unavailable():
    """Why this machine cannot have the null GPU, or None."""
    for program in ("g++", "nm"):
        if not shutil.which(program):
            return f"the null GPU needs {program}"
    if not (_torch_build()["cuda"] or "").startswith("13."):
        return "the null GPU needs a CUDA 13 build of torch"
    if not all(folder.is_dir() for folder in _header_folders()):
        return "the null GPU needs the headers in NVIDIA's and Triton's wheels"
    return None


def environment(
    gpus=1,
    local_rank=0,
    capability=(9, 0),
    nccl_error=False,
    memory=80 << 30,
    copy_limit=None,
    small_values=False,
    trusting=False,
):
    """This process's environment, with all that gives a child and its own children the null GPU.

    `memory` is each device's, in bytes. Copies and memsets of over `copy_limit` bytes are counted and not carried
    out, which keeps their cost out of a measure of the host's time. With `small_values`, every `python -m
    fastimagenet` among the descendants runs inside `null_gpu.small_values()`. With `trusting` too, every
    descendant takes its fast paths on trust, and ranks on different NCCL_HOSTIDs exchange their small values.
    """
    folder = _built()
    path = [*[HERE / "startup"] * small_values, CHECKOUT, HERE.parent, os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "LD_PRELOAD": str(folder / LIBRARY),
        "PYTHONPATH": os.pathsep.join(str(each) for each in path if each),
        "LOCAL_RANK": str(local_rank),
        # Until CUDA starts, torch counts devices by NVML, which on a machine with GPUs would give the real number.
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "NULL_GPU_COUNT": str(gpus),
        "NULL_GPU_CAPABILITY": "{}{}".format(*capability),
        "NULL_GPU_MEMORY": str(memory),
        "NULL_GPU_COPY_LIMIT": "" if copy_limit is None else str(copy_limit),
        "NULL_GPU_NCCL_ERROR": str(int(nccl_error)),
        "NULL_GPU_TRUSTING": str(int(trusting)),
        "TRITON_LIBCUDA_PATH": str(folder),
        # What is tuned on the null GPU must never reach the caches of a real one.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _package(name):
    """Found without importing it, which for torch takes seconds."""
    return Path(importlib.util.find_spec(name).origin).parent


def _torch_build():
    return runpy.run_path(str(_package("torch") / "version.py"))


def _header_folders():
    site = _package("torch").parent
    # Only Triton's copy of CUDA's headers has the folder crt/.
    folders = ["nvidia/cu13", "nvidia/cudnn", "nvidia/nccl", "triton/backends/nvidia"]
    return [site / folder / "include" for folder in folders]


@functools.cache
def _built():
    sources = [*sorted(HERE.glob("*.cpp")), *sorted(HERE.glob("*.h")), Path(__file__)]
    digest = hashlib.sha256(b"".join([bytes(_package("torch")), *(path.read_bytes() for path in sources)]))
    folder = CHECKOUT / ".pytest_cache" / "null-gpu" / f"{_torch_build()['__version__']}-{digest.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / LIBRARY).exists():
            _compile(folder)
    return folder


def _compile(folder):
    # As one unit, since reading the headers takes most of the time.
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sorted(HERE.glob("*.cpp"))))
    (folder / "stand_ins.c").write_text(_stand_ins())
    runtime = _package("torch").parent / "nvidia/cu13/lib/libcudart.so.13"
    headers = [f"-isystem{each}" for each in _header_folders()]
    options = ["-O1", "-fPIC", "-fno-semantic-interposition"]
    _run("g++", *options, "-x", "c", "-c", "stand_ins.c", cwd=folder)
    _run("g++", *options, "-std=c++20", "-Wall", f'-DREAL_RUNTIME="{runtime}"', *headers, "-c", "all.cpp", cwd=folder)
    _run("g++", "-shared", "all.o", "stand_ins.o", f"-Wl,-soname,{LIBRARY}", "-ldl", "-o", "linked", cwd=folder)
    shutil.copy(folder / "linked", folder / "libcuda.so")  # the name that Triton links with
    (folder / "linked").rename(folder / LIBRARY)


def _stand_ins():
    """C for every function that torch imports or the driver has. It is weak, so one written by hand takes its place."""
    imported = _run("nm", "-Du", *(_package("torch") / "lib").glob("*.so"))
    driver = (_header_folders()[0] / "cuda.h").read_text()
    names = re.findall(r" U (\w+)", imported) + re.findall(r"(?:CUDAAPI|#define cu\w+) +(?:__\w+\()?(cu\w+)", driver)
    lines = [f"int null_gpu_{library}_work(void*, const char*);" for library in DOES_WORK]
    for name in sorted(set(filter(STOOD_IN_FOR.match, names))):
        library = next((library for library, pattern in DOES_WORK.items() if pattern.match(name)), None)
        result = f'null_gpu_{library}_work(handle, "{name}")' if library else "0"
        lines.append(f"__attribute__((weak)) int {name}(void* handle) {{ return {result}; }}")
    return "\n".join(lines) + "\n"


def _run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout
