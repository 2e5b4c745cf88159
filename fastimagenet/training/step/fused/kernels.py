"""The Triton kernels, under the names that their counterparts have in reference.py."""

from fastimagenet.training.step.fused.batch_norm import batch_norm, batch_norm_add_relu
from fastimagenet.training.step.fused.pooling import blur, max_pool
from fastimagenet.training.step.fused.products import product, sums_over_rows
from fastimagenet.training.step.fused.small_matrices import fold_norm, unfold_gradients
from fastimagenet.training.step.fused.stem import norm_relu_pool

__all__ = [
    "batch_norm",
    "batch_norm_add_relu",
    "blur",
    "fold_norm",
    "max_pool",
    "norm_relu_pool",
    "product",
    "sums_over_rows",
    "unfold_gradients",
]
