"""`make gpu-check`: every test that needs a GPU, then the GPU benchmarks, within eight minutes.

It runs from a bare checkout, with whichever Python has torch, and so imports only the standard library.
"""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

LIMIT_SECONDS = 470
# What the last compilation, started just inside the budget, and the turns after it may still take.
RESERVE_SECONDS = 130
PACKAGES = {
    "PIL": "pillow",
    "tomli_w": "tomli-w",
    "xdist": "pytest-xdist",
    "pytest_timeout": "pytest-timeout",
    **{name: name for name in ("torch", "torchvision", "numba", "simplejpeg", "pydantic", "typer", "rich")},
    **{name: name for name in ("safetensors", "filelock", "pytest", "hypothesis", "psutil")},
}
GPU_TESTS = ("test_loader", "test_renderers", "test_step", "test_compilation", "test_launch", "test_accuracy")


def run(title: str, arguments: list[str], seconds: float) -> bool:
    print(f"\n== {title}", flush=True)
    with subprocess.Popen([sys.executable, "-m", *arguments], start_new_session=True) as process:
        try:
            return process.wait(max(seconds, 0)) == 0
        except subprocess.TimeoutExpired:
            print(f"Stopped: {title} ran out of time.")
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    deadline = time.monotonic() + LIMIT_SECONDS
    if missing := [package for module, package in PACKAGES.items() if not importlib.util.find_spec(module)]:
        sys.exit(f"{sys.executable} lacks some packages. Run `make setup`, or: pip install {' '.join(missing)}")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU, so nothing was checked. `make test` runs the CPU's twins.")
    print(f"torch {torch.__version__}, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
    data = Path(os.environ.get("FASTIMAGENET_TEST_DATA", "../shared/data"))
    photographs = str(data / "imagenet-originals.tar")

    def left() -> float:
        return deadline - time.monotonic()

    tests = ["pytest", "-q", "-n", "4", "-m", "gpu", *(f"tests/{name}.py" for name in GPU_TESTS)]
    passed = {"tests": run("tests", tests, left() / 2)}
    passed["loaders"] = run("loaders", ["benchmarks.renderers", photographs], 60)
    budget = f"--budget={left() - RESERVE_SECONDS}"
    passed["training"] = run("training", ["benchmarks.step", photographs, budget], left())
    print("\n" + ", ".join(f"{name}: {'ok' if ok else 'FAILED'}" for name, ok in passed.items()))
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
