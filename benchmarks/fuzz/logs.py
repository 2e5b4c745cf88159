"""Fuzz the readers of tables, console logs and JSON lines. Any bytes must give sound results or a UserError.

python -m benchmarks.fuzz.logs -max_total_time=240 -rss_limit_mb=1024 -timeout=5
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

SEEDS = (
    b"epoch\thours\ttop1Accuracy\ttop5Accuracy\n0\t0.5\t40.25\t70.5\n1.5\t1.0\t76.5\t93.0\n1.5\t1.2\t76.6\t93.1\n",
    b'Run 2;;\n"Epoch";"Hours";"Top-1 accuracy (%)";flipAveraged\n1;0,5;0,4;1\n2;1,5;0,76%;1\n3;2;;',
    b"~~epoch\thours\ttop1\ttop5\n~~0\t0.5\t\t10.500\t\t26.712\nImage size: 128\n~~1\t0.6\t70.000\t90.000\n"
    b"[rank0]: ~~epoch\thours\ttop1\ttop5\n\x1b[2K~~1\t0.7\t76.500\t93.000\n~~2\t0.8\t77.000\t94.00",
    b"epoch,train_loss,eval_top1,eval_top5,lr\r\n0,6.8,0.872,3.34,1e-05\r\n1,nan,76.5,93.1,0.1\r\n",
    b'{"train_loss": NaN, "test_acc1": 10.0, "test_acc5": 30.0, "epoch": 0}\n{"epoch": 1}\n'
    b'{"test_acc1": 76.5, "test_acc5": 93.1, "epoch": 2}\n{"test_acc1": 1.5, "test_acc5": 3.1, "epoch": 1}\n',
    b'{"relative_time": 60.0, "top_1": 0.1, "top_5": 0.3, "epoch": 0}\n{"relative_time": 90, "train_loss": 1.5}\n'
    b'{"relative_time": 120.5, "top_1": 0.765, "top_5": 0.931, "train_loss": null, "epoch": 1}\n',
)


def check(content: bytes, path: Path) -> bool:
    """Read `content` as `report` does, and return whether it was accepted. Any other outcome raises."""
    from fastimagenet.errors import UserError
    from fastimagenet.reports import formatting
    from fastimagenet.reports.logs import Hints, Metric, Unit
    from fastimagenet.reports.report import read_results
    from fastimagenet.runs.metrics import Target

    path.write_bytes(content)
    hints = Hints((None, *Unit)[len(content) % 3], (None, *Metric)[len(content) // 3 % 3])
    try:
        results = read_results(path, hints)
    except UserError as error:
        assert str(path) in str(error)
        return False
    formatting.comparison(results, Target())
    for result in results:
        json.dumps(result.summary(Target()), allow_nan=False)
        formatting.epoch_table(result), formatting.target_sentence(result, Target())
        for row in result.rows:
            assert (row.hours is None) == result.untimed and result.epochs_done_at(row) >= 0, row
            assert all(0 <= (score or 0) <= 100 for score in row[2:]), row
            assert (top5 := result.score(row, "top5")) is None or (row.top1 or 0) <= top5, row
        for row, later in itertools.pairwise(result.rows):
            assert row.epoch <= later.epoch and (row.hours or 0) <= (later.hours or 0), (row, later)
    return True


def main() -> None:
    import atheris

    with atheris.instrument_imports(include=["fastimagenet.reports"]):
        import fastimagenet.reports.formatting
        import fastimagenet.reports.report  # noqa: F401

    scratch = Path(tempfile.mkdtemp(prefix="fuzz-logs-"))  # kept, since it gets the inputs that fail
    (corpus := scratch / "corpus").mkdir()
    for number, seed in enumerate(SEEDS):
        (corpus / str(number)).write_bytes(seed)
    options = [sys.argv[0], f"-artifact_prefix={scratch}/", *sys.argv[1:], str(corpus)]
    atheris.Setup(options, lambda content: check(content, scratch / "log"))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
