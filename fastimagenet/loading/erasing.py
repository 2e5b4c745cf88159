"""Giving parts of a batch the mean colour, on its device: random erasing (Zhong and others, 2017), and padding."""

import numpy as np
import torch

from fastimagenet.loading.transfer import Transfer


def erase(images: torch.Tensor, boxes: np.ndarray, transfer: Transfer) -> None:
    """Set one box of each N x H x W x 3 image to zero. A box is (top, left, height, width), and may be empty."""
    if images.is_cpu:
        for image, (top, left, rows, columns) in zip(images, boxes.tolist(), strict=True):
            image[top : top + rows, left : left + columns] = 0
        return
    erase_with_mask(images, boxes, transfer)


def erase_with_mask(images: torch.Tensor, boxes: np.ndarray, transfer: Transfer) -> None:
    """Erase all the boxes in one copy and two kernels."""
    images.masked_fill_(_within(boxes, images, transfer), 0)


def erase_padding(images: torch.Tensor, unpadded: np.ndarray, transfer: Transfer) -> None:
    """Set all but one box of each image to zero."""
    images.masked_fill_(~_within(unpadded, images, transfer), 0)


def _within(boxes: np.ndarray, images: torch.Tensor, transfer: Transfer) -> torch.Tensor:
    _, height, width, _ = images.shape
    top, left, rows, columns = boxes.T[:, :, None]
    down, across = np.arange(height) - top, np.arange(width) - left
    inside = np.hstack([(down >= 0) & (down < rows), (across >= 0) & (across < columns)])
    in_rows, in_columns = transfer.upload(torch.from_numpy(inside)).split([height, width], dim=1)
    return in_rows[:, :, None, None] & in_columns[:, None, :, None]
