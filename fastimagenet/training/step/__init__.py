"""One update of the network: its passes, the all-reduce, the optimizer, and replaying all that as a CUDA graph."""
