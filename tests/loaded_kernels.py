"""Importing this compiles or loads the loader's kernels, so that no test's process spends its time limit on that."""

from fastimagenet.data.loader.kernel_cache import load_kernels

load_kernels()
