"""The run folder's format, and its copy on S3."""

FORMAT = 1  # here and not in run_folder.py, whose imports would slow the start of `report`
