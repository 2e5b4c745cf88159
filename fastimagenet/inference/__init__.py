"""Measuring a network's accuracy, during a run or afterwards."""
