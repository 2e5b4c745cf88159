"""Ways to start a run's processes. Each ends in torchrun."""
