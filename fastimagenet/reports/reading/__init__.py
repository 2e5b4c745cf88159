"""Tables and console logs as people have them: lines -> entries -> runs -> accuracies in percent."""

from fastimagenet.reports.reading.accuracies import Hints, Metric, Unit
from fastimagenet.reports.reading.tables import Table, read_tables

__all__ = ["Hints", "Metric", "Table", "Unit", "read_tables"]
