"""Which entries make one run, in a file that may repeat epochs, resume a run or hold several."""

from dataclasses import replace

from fastimagenet.errors import some_of
from fastimagenet.reports.reading.entries import Entry, Listing


def split_into_runs(listing: Listing) -> list[list[Entry]]:
    """Each run has its epochs once and in order, and hours that never fall."""
    runs: list[dict[int, Entry]] = [{}]  # by epoch
    hours_before = 0.0  # what a restarted clock has lost
    overruled: list[int] = []
    for written in _in_order(listing):
        run, entry = runs[-1], _later(written, hours_before)
        row, known = entry.row, run.get(entry.row.epoch)
        if known and known.row == row:
            continue  # a resumed run prints its table again
        last = next(reversed(run.values()), entry)
        restarted = entry.header_line != last.header_line
        from_another_rank = row.epoch == last.row.epoch and not restarted
        if row.hours < last.row.hours and not from_another_rank:
            if row.epoch <= next(iter(run)):
                runs.append({row.epoch: written})
                hours_before = 0.0
                continue
            if not restarted:
                raise listing.error(
                    entry.line,
                    f"the hours fall from {last.row.hours:g} to {row.hours:g}. They must count from the start of the "
                    "run. Mend the line, or put the header above it if the run was resumed there.",
                )
            hours_before = last.row.hours
            entry = _later(written, hours_before)
            listing.note(
                entry.line,
                f"the clock starts again at epoch {row.epoch}. This is read as a resume, and the {hours_before:g} "
                "hours before it are added. If it is another run, give it a file of its own.",
            )
        while run and next(reversed(run)) >= row.epoch:
            _, undone = run.popitem()
            if (undone.row.epoch, *undone.row[2:]) != (row.epoch, *row[2:]):
                overruled.append(entry.line)
        run[row.epoch] = entry
    if overruled:
        others = sorted(set(overruled))[1:]
        also = f" The same goes for lines {some_of(others)}." if others else ""
        listing.note(overruled[0], f"this epoch was logged before. The later rows count, as after a resume.{also}")
    for number, run in enumerate(runs[1:], 2):
        listing.note(next(iter(run.values())).line, f"epochs and hours start again, so this is read as run #{number}.")
    return [list(run.values()) for run in runs]


def _in_order(listing: Listing) -> list[Entry]:
    """A spreadsheet may have been sorted by any column."""
    entries = listing.entries
    one_table = not listing.marked and len({entry.header_line for entry in entries}) == 1
    if one_table and len({entry.row.epoch for entry in entries}) == len(entries):
        return sorted(entries, key=lambda entry: entry.row.epoch)
    return entries


def _later(entry: Entry, hours: float) -> Entry:
    return replace(entry, row=entry.row._replace(hours=round(entry.row.hours + hours, 9))) if hours else entry
