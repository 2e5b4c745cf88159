import os
import sys

import pytest
from support import run

# Prints the kernels that the run's own process compiles after the other has ended.
PROGRAM = """
import sys
import numba.core.event
import fastimagenet as fi
from fastimagenet.data.loader import kernel_cache

with numba.core.event.install_recorder("numba:compile") as recorder:
    fi.train(*sys.argv[1:], device="cpu", overrides={"ranks": 1, "epochs": 1, "batch": 50})
compiled = {each.data["dispatcher"].py_func.__name__ for _, each in recorder.buffer}
print(kernel_cache.start_compiling().returncode, *compiled)
"""


@pytest.mark.lengthy
def test_on_a_new_installation_another_process_compiles_the_loaders_kernels(store, recipe, tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    printed = run(sys.executable, "-c", PROGRAM, store, recipe, tmp_path / "run", env=environment).ok().out
    status, *compiled = printed.splitlines()[-1].split()
    assert (status, "first_outside" in compiled) == ("0", True)
    assert not {"crops_kernel", "draw_crops", "shuffle"} & set(compiled)
    program = "from fastimagenet.data.loader import kernel_cache; print(kernel_cache.start_compiling())"
    assert run(sys.executable, "-c", program, env=environment).ok().out == "None\n"
