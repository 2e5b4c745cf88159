"""The run folder's format, and its copy on S3."""

CONSOLE_LOG = "console.log"  # what a run printed, if a sweep started it
COPIED_BACK_VARIABLE = "FASTIMAGENET_RUN_IS_COPIED_BACK"  # set for the ranks of a run that is launched over ssh
FORMAT = 2  # here and not in run_info.py, whose imports would slow the start of `report`
# The keys in the metadata of a weights file.
DESCRIPTION_KEY = "fastimagenet"
INPUTS_KEY = "fastimagenet_inputs"
TRAINED_ON_KEY = "fastimagenet_trained_on"
