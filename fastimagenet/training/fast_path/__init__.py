"""Capturing and compiling the step, where that agrees with the plain step on this hardware and is faster."""
