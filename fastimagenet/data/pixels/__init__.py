"""Compiled image code that runs without the GIL. numba builds it at first use, so installing needs no compiler."""
