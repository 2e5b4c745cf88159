"""The layers that run on Triton's kernels, under the names that they have in reference.py."""

from functools import partial

from fastimagenet.training.kernels.batch_norm import batch_norm, batch_norm_add_relu
from fastimagenet.training.kernels.folding import Arithmetic, fold_with
from fastimagenet.training.kernels.pooling import blur, max_pool
from fastimagenet.training.kernels.products import product, sums_over_rows
from fastimagenet.training.kernels.small_matrices import fold_norm, unfold_gradients
from fastimagenet.training.kernels.stem import norm_relu_pool

__all__ = ["batch_norm", "batch_norm_add_relu", "blur", "fold", "max_pool", "norm_relu_pool"]

fold = partial(fold_with, Arithmetic(product, sums_over_rows, fold_norm, unfold_gradients))
