"""A run's folder, the record of its inputs, and its copy on S3."""

from fastimagenet.errors import UserError

COPIED_BACK_VARIABLE = "FASTIMAGENET_RUN_IS_COPIED_BACK"  # set for the ranks of a run that is launched over ssh
# The keys in the metadata of a weights file.
DESCRIPTION_KEY = "fastimagenet"
INPUTS_KEY = "fastimagenet_inputs"
TRAINED_ON_KEY = "fastimagenet_trained_on"


class LongerRunError(UserError):
    """A run cannot be lengthened in its own folder. The text ends in `ADD`, and the options that make a new run."""

    ADD = "add:\n  "
