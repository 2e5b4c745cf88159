"""Where bytes are kept: folders on a disk, on S3 or in a zip, and tars, which can only be read in order."""
