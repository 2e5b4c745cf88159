"""Setting a share of the pictures aside by their content, so that none changes sides when others come or go."""

import hashlib

import numpy as np

from fastimagenet.store.image_keys import scrambled


def set_aside(keys: np.ndarray, labels: np.ndarray, share: float, purpose: str) -> np.ndarray:
    """Return whether each picture is set aside. Each has the chance `share`, drawn from its key and the `purpose`.

    A class that this leaves with nothing to train on, or nothing to score, gets the picture that came closest.
    """
    salt = np.frombuffer(hashlib.sha256(purpose.encode()).digest()[:8], "<u8")
    draws, picture_of = np.unique(scrambled(keys ^ salt), return_inverse=True)
    is_aside = draws < np.uint64(min(int(share * 2**64), 2**64 - 1))
    # One row for each picture and class that it is in. By class, and within it from the lowest draw.
    row_labels, row_pictures = np.divmod(np.unique(labels.astype(np.int64) * len(draws) + picture_of), len(draws))
    starts = np.searchsorted(row_labels, np.arange(row_labels[-1] + 2))
    classes = [pictures for pictures in np.split(row_pictures, starts[1:-1]) if len(pictures)]
    for pictures in classes:
        if is_aside[pictures].all():
            is_aside[pictures[-1]] = False
    # A picture that is in several classes may be all that one of the others trains on.
    in_one_class = np.bincount(row_pictures) == 1
    for pictures in classes:
        if len(pictures) > 1 and not is_aside[pictures].any():
            is_aside[pictures[in_one_class[pictures]][:1]] = True
    return is_aside[picture_of]
