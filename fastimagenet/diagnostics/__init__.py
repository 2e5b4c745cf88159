"""How fast a run is and why: the doctor, the time left, warnings of slowness, and profiling."""
