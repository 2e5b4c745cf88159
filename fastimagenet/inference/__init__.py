"""Running trained weights: validation during a run, `evaluate` and `predict`."""
