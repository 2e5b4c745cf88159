"""Reading tables and console logs: parse the rows, split them into runs, and convert accuracies to percent."""

from fastimagenet.reports.reading.accuracies import Hints, Metric, Unit
from fastimagenet.reports.reading.tables import Table, read_tables

__all__ = ["Hints", "Metric", "Table", "Unit", "read_tables"]
