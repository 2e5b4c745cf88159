"""One module for each form of image set. Its `find` gives a Source if a folder holds that form."""
