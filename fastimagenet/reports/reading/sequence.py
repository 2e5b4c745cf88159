"""Splitting a file's rows into runs. The file may repeat epochs, resume a run or hold several."""

from dataclasses import replace

from fastimagenet.errors import some_of
from fastimagenet.reports.reading.entries import ParsedFile, ParsedRow


def split_into_runs(parsed: ParsedFile) -> list[list[ParsedRow]]:
    """Return the runs, each with its epochs once and in order, and with hours that never fall."""
    runs: list[dict[int, ParsedRow]] = [{}]  # by epoch
    hours_before = 0.0  # the hours from before the clock restarted
    replaced_at: list[int] = []
    for written in _in_order(parsed):
        run, entry = runs[-1], _with_hours_added(written, hours_before)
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
                raise parsed.error(
                    entry.line,
                    f"the hours fall from {last.row.hours:g} to {row.hours:g}. They must count from the start of the "
                    "run. Mend the line, or put the header above it if the run was resumed there.",
                )
            hours_before = last.row.hours
            entry = _with_hours_added(written, hours_before)
            parsed.note(
                entry.line,
                f"the clock starts again at epoch {row.epoch}. This is read as a resume, and the {hours_before:g} "
                "hours before it are added. If it is another run, give it a file of its own.",
            )
        while run and next(reversed(run)) >= row.epoch:
            _, undone = run.popitem()
            if (undone.row.epoch, *undone.row[2:]) != (row.epoch, *row[2:]):
                replaced_at.append(entry.line)
        run[row.epoch] = entry
    if replaced_at:
        others = sorted(set(replaced_at))[1:]
        also = f" The same goes for lines {some_of(others)}." if others else ""
        parsed.note(replaced_at[0], f"this epoch was logged before. The later rows count, as after a resume.{also}")
    for number, run in enumerate(runs[1:], 2):
        parsed.note(next(iter(run.values())).line, f"epochs and hours start again, so this is read as run #{number}.")
    return [list(run.values()) for run in runs]


def _in_order(parsed: ParsedFile) -> list[ParsedRow]:
    """Sort a single table by epoch, since a spreadsheet may have been sorted by another column."""
    entries = parsed.entries
    one_table = not parsed.marked and len({entry.header_line for entry in entries}) == 1
    if one_table and len({entry.row.epoch for entry in entries}) == len(entries):
        return sorted(entries, key=lambda entry: entry.row.epoch)
    return entries


def _with_hours_added(entry: ParsedRow, hours: float) -> ParsedRow:
    return replace(entry, row=entry.row._replace(hours=round(entry.row.hours + hours, 9))) if hours else entry
