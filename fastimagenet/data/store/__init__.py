"""The packed format: a few large files of uniform images, made once and memory-mapped for training."""
