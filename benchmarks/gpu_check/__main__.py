"""Check the GPU code on a real GPU, in stages that each stand alone and end within eight minutes.

Usage: python -m benchmarks.gpu_check [STAGE ...] [--results FOLDER] [--bundle FOLDER] [--rehearse]
Each stage writes its log, and adds to figures.json, as it goes.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check import bundle
from benchmarks.gpu_check.stage import Stage
from benchmarks.gpu_check.stages import STAGES


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", type=int, nargs="*", metavar="STAGE", help=f"from 1 to {len(STAGES)}; default: all")
    parser.add_argument("--results", type=Path, default=Path("gpu-check"))
    parser.add_argument("--bundle", type=Path, default=bundle.FOLDER, help="what `make gpu-bundle` made")
    parser.add_argument("--rehearse", action="store_true", help="run a small version on the null GPU")
    arguments = parser.parse_args()
    if unknown := [number for number in arguments.stages if not 1 <= number <= len(STAGES)]:
        parser.error(f"there is no stage {unknown[0]}; they go from 1 to {len(STAGES)}")
    data = bundle.unpack(arguments.bundle, scratch / "site")
    if arguments.rehearse:
        from benchmarks.harness import null_gpu_environment

        os.environ.update(null_gpu_environment(small_values=True, trusting=True))
    verdicts = {}
    for number in arguments.stages or range(1, len(STAGES) + 1):
        name, check = list(STAGES.items())[number - 1]
        with Stage(f"{number}-{name}", arguments.results, scratch, data, arguments.rehearse) as stage:
            check(stage)
        verdicts |= {f"{stage.name}: {what}": ok for what, ok in stage.verdicts.items()}
    print("", *(f"{'ok' if ok else 'FAILED':6} {what}" for what, ok in verdicts.items()), sep="\n")
    print(f"The logs and figures are in {arguments.results}.")
    if arguments.rehearse:
        print("This was a dry run. The null GPU computes nothing, so its tests fail and its figures mean nothing.")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
