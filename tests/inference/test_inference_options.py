"""The options that `evaluate` and `predict` share, as programs give them."""

import numpy as np
import pytest

from fastimagenet.errors import UserError
from fastimagenet.inference.options import InferenceOptions


def test_numpys_values_and_a_size_as_text_are_taken():
    options = InferenceOptions.checked({"size": np.int64(64), "source": "160", "rect": np.True_, "arch": print})
    assert (options.size, options.source, options.rect, options.arch) == (64, 160, True, print)
    assert InferenceOptions.checked(dict(options)) == options


@pytest.mark.parametrize(
    ("given", "phrase"),
    [
        ({"precision": "half"}, "precision cannot be 'half'.*'fp16'"),
        ({"batch": 0}, "batch cannot be 0. Make it 1 or more"),
        ({"flip_average": "maybe"}, "flip_average cannot be 'maybe'"),
        ({"source": "huge"}, "'huge' is not a size"),
        ({"rect": True, "resize_mode": "pad"}, "Leave out --rect"),
        ({"colour": 1}, "There is no option 'colour'. Leave it out"),
    ],
)
def test_a_wrong_option_is_named(given, phrase):
    with pytest.raises(UserError, match=phrase):
        InferenceOptions.checked(given)
