"""The words of a 2018 command line, read as the old scripts read them."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn, get_args

from fastimagenet.errors import UserError, did_you_mean
from fastimagenet.options import Options, flag_of

_ABOUT = """Run a command line of the 2018 fast.ai/DIUx scripts, alone or under torchrun.

Example: fastimagenet legacy /data/packed --save-dir runs/first --fp16 --init-bn0 --epochs 45 --lr 0.4 -b 192"""
# Flag: the values that it takes, and why it no longer does anything.
_OBSOLETE: dict[str, tuple[int | str, str]] = {
    "--distributed": (0, "a run is distributed when torchrun starts it"),
    "--c10d": (0, "a run is distributed when torchrun starts it"),
    "--dist-url": (1, "the ranks meet through torchrun"),
    "--dist-backend": (1, "GPUs use NCCL, and CPUs Gloo"),
    "--local_rank": (1, "torchrun gives each process its rank"),
    "--log_all_workers": ("?", "the first rank logs for all"),
    "--internal_config_fn": (1, "run.json records how a run was started"),
    "--skip-auto-shutdown": (0, "the machine is never shut down"),
    "--auto-shutdown-success-delay-mins": (1, "the machine is never shut down"),
    "--auto-shutdown-failure-delay-mins": (1, "the machine is never shut down"),
}
# These changed the result, so to pass over them would train something else.
_REFUSED = {
    "--short-epoch": "For a quick trial, leave it out and give fewer epochs or a smaller data set.",
    "--synthetic-data": "`fastimagenet demo` trains on synthetic images.",
    "--factorized-resnet": "Give a network of your own as --arch module:function.",
    "--scale-lr": "Multiply the rates in --phases by it.",
    "--autoscale-lr2batch": "Write the scaled rates into --phases.",
}
_OPTIONS_OF_TRAIN = ("device", "half_on_cpu", "timeout")
_LAUNCHER = re.compile(r"(.*/)?(python[\d.]*|torchrun)|[A-Z][A-Z\d_]*=.*")
_TYPESET = re.compile("[\u2013\u2014\u2018-\u201f]")


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Return the flags, with `options`, `launcher` (a pasted launcher's flags) and `notes` (on flags without effect).

    A flag of the recipe is None unless it was given, where that matters.
    """
    own, launcher_words = _without_launcher(list(words))
    parser = _parser()
    line, unknown = parser.parse_known_args(own)
    if line.data is None and not str(line.log_all_workers or 0).isdecimal():
        line.data = line.log_all_workers  # it was given bare, just before DATA
    if unknown or (line.data and _TYPESET.match(line.data)):
        raise _not_understood(unknown or [line.data], line, parser)
    # -j 0 meant loading in the training process, so it becomes one thread.
    workers = None if line.workers is None else max(line.workers, 1)
    of_2018 = {"workers": workers, "log_every": line.print_freq, "profile": line.prof}
    line.options = Options.checked(of_2018 | {name: getattr(line, name) for name in _OPTIONS_OF_TRAIN})
    line.launcher = _read_launcher(launcher_words)
    line.notes = [
        f"{flag} no longer does anything: {reason}."
        for flag, (_, reason) in _OBSOLETE.items()
        if getattr(line, flag[2:].replace("-", "_")) is not None
    ]
    if launcher_words:
        line.notes.append("What comes before the script's name is not run; only its count of processes is kept.")
    return line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. `fastimagenet legacy --help` lists the flags.")


class _Refuse(argparse.Action):
    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        flag = self.option_strings[0]
        raise UserError(f"{flag} is not supported, and the result would differ without it. {_REFUSED[flag]}")


def _without_launcher(words: list[str]) -> tuple[list[str], list[str]]:
    """Takes out `train_imagenet_nv.py`, and any `python -m torch.distributed.launch ...` before it."""
    script = next((n for n, word in enumerate(words) if word.endswith(".py") and not word.startswith("-")), None)
    if script is None:
        return words, []
    start = next((n for n, word in enumerate(words[:script]) if _LAUNCHER.fullmatch(word)), script)
    return words[:start] + words[script + 1 :], words[start:script]


def _read_launcher(words: list[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--nproc_per_node", "--nproc-per-node", type=_positive)
    parser.add_argument("--nnodes", type=_positive, default=1)
    parser.add_argument("--node_rank", "--node-rank", type=int, default=0)
    return parser.parse_known_args(words)[0]


def _not_understood(unknown: list[str], line: argparse.Namespace, parser: argparse.ArgumentParser) -> UserError:
    word = unknown[0]
    if any(map(_TYPESET.search, [*unknown, line.phases or ""])):
        return UserError("The command has curly quotes or long dashes, as word processors make. Retype them.")
    if line.phases and line.phases.count("[") > line.phases.count("]"):
        return UserError("The shell has cut --phases at its spaces. Put the whole list in double quotes.")
    if word.startswith("-"):
        advice = did_you_mean(word.partition("=")[0], re.findall(r"--[\w-]+", parser.format_help()))
        return UserError(f"There is no flag {word}.{advice} `fastimagenet legacy --help` lists them.")
    return UserError(f"{word!r} follows no flag, and DATA is already {line.data!r}. Give lists without spaces.")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "fastimagenet legacy",
        "%(prog)s DATA [FLAGS]\n       %(prog)s --print-schedule [FLAGS]",
        _ABOUT,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", nargs="?", metavar="DATA", help="Class folders in train/ and validation/, or a store.")
    _add_model(parser.add_argument_group("the model").add_argument)
    _add_schedule(parser.add_argument_group("the schedule: --phases, or the others").add_argument)
    _add_run(parser.add_argument_group("the run").add_argument)
    _add_new(parser.add_argument_group("new since 2018").add_argument)
    add = parser.add_argument_group("accepted with a note").add_argument
    for flag, (values, reason) in _OBSOLETE.items():
        names = [flag, "--local-rank"] if flag == "--local_rank" else [flag]
        takes: dict[str, Any] = {"metavar": "X"} | ({"nargs": "?", "const": "1"} if values == "?" else {})
        add(*names, default=None, help=f"No effect: {reason}.", **(takes if values else {"action": "store_true"}))
    for flag in _REFUSED:
        add(flag, action=_Refuse, nargs="?", help=argparse.SUPPRESS)
    return parser


def _add_model(add: Any) -> None:
    add("-a", "--arch", help="A torchvision classifier, timm:NAME or module:function.  [default: resnet50]")
    add("--pretrained", action="store_true", help="Start from the network's published weights.")
    add("--fp16", action="store_true", help="Train in half precision.")
    add("--loss-scale", type=float, metavar="X", help="For --fp16.  [default: 1; 1024 with --phases]")
    add("--init-bn0", action="store_true", help="Start residual blocks as the identity, and warm up above --lr.")
    add("--no-bn-wd", action="store_true", help="Exempt BatchNorm from weight decay.")
    add("--momentum", type=float, default=0.9, metavar="X", help="[default: 0.9]")
    add("--weight-decay", "--wd", type=float, default=1e-4, metavar="X", help="[default: 1e-4]")
    add("--world-size", type=int, metavar="N", help="The GPUs that it is written for.  [default: torchrun's, or 8]")


def _add_schedule(add: Any) -> None:
    switch = {"action": "store_true", "default": None}
    add("--phases", metavar="LIST", help="Literals, as in \"[{'ep':0,'sz':128,'bs':512}, {'ep':(0,5),'lr':(1,2)}]\".")
    add("--epochs", type=int, metavar="N", help="[default: 45]")
    add("--lr", "--learning-rate", type=float, metavar="X", help="[default: 0.1]")
    add("--lr-sched", metavar="W,A,B,C", help="The warm-up's end and three drops.  [default: 0.1,0.47,0.78,0.95]")
    add("--resize-sched", metavar="A,B", help="Where 224 and 288 pixels begin.  [default: 0.4,0.92]")
    add("-b", "--batch-size", metavar="N", help="Images a GPU; 288 pixels always have 128.  [default: 192]")
    add("--batch-sched", metavar="N,N,N", help="Images a GPU at 128, 224 and 288 pixels.")
    add("--lr-linear-scale", **switch, help="Scale the rate with each size's batch.")
    add("--val-ar", **switch, help="Validate in rectangles at 288 pixels.")
    add("--use-352-folder", **switch, help="Cut 224-pixel training crops from the stored size 352.")


def _add_run(add: Any) -> None:
    add("--save-dir", "--out", metavar="RUN", help="The run folder. The same command resumes it.")
    add("--logdir", metavar="RUN", help="The run folder, if there is no --save-dir.")
    add("--name", help="With neither, the run folder is runs/NAME.  [default: imagenet]")
    add("--resume", "--continue-from", metavar="PATH", help="A run folder, or one of its checkpoints.")
    add("--start-epoch", type=int, default=0, metavar="N", help="Only beside --resume, which overrules it.")
    add("-e", "--evaluate", action="store_true", help="Score --resume, --pretrained or the run folder.")
    add("-j", "--workers", type=int, metavar="N", help="Loader threads a process.  [default: its share of the cores]")
    add("-p", "--print-freq", type=_positive, metavar="STEPS", help="Steps between metrics.")
    add("--prof", action="store_true", help="Trace a few steps into RUN/trace.json.gz.")


def _add_new(add: Any) -> None:
    add("--print-schedule", action="store_true", help="Print the recipe as TOML, and do nothing else.")
    add("--packed", metavar="DIR", help="Where to keep the packed copy of DATA.  [default: DATA-packed]")
    add("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE", help="Change the recipe.")
    add("--seed", type=int, metavar="N", help="Decides the initial weights, order and crops.")
    for name in _OPTIONS_OF_TRAIN:
        field = Options.model_fields[name]
        value = {"metavar": field.title, "choices": get_args(field.annotation) or None}
        takes = {"action": "store_true"} if field.annotation is bool else value
        add(flag_of(name), default=field.default, help=field.description, **takes)
