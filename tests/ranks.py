"""Runs a command line as several real ranks, forked from a server that has imported torch only once."""

import multiprocessing
import os
import socket
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

from support import Outcome

from fastimagenet.cli.app import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["fastimagenet.api", "fastimagenet.inference.evaluate", "loaded_kernels"])
# Settings that a test may have made since the server started.
_CURRENT = ("AWS_", "FASTIMAGENET_", "no_proxy")


def on_ranks(count, *arguments, before=None, meddle=None, homes=None, **environment):
    """As under torchrun, the first failure ends the other ranks. The output is all ranks' together.

    Each rank first calls `before`, which without `arguments` is all that it does. `meddle` is called with the running
    processes. With `homes`, each rank is a machine, and starts in its own.
    """
    with tempfile.TemporaryDirectory() as scratch, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        environment = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count} | environment
        environment = {name: os.environ[name] for name in os.environ if name.startswith(_CURRENT)} | environment
        probe.close()
        for name in ("1", "2"):  # a rank may be killed before it opens them
            Path(scratch, name).touch()
        places = [{"RANK": n, "LOCAL_RANK": n} for n in range(count)]
        for place, home in zip(places, homes or (), strict=False):
            place |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "HOME": home}
        ranks = [
            _CONTEXT.Process(target=_rank, args=(before, arguments, environment | places[n], scratch))
            for n in range(count)
        ]
        for rank in ranks:
            rank.start()
        code, running = 0, {rank.sentinel: rank for rank in ranks}
        try:
            if meddle:
                meddle(ranks)
            while running and not code:
                ended = running.pop(wait(running)[0])
                ended.join()
                code = ended.exitcode
        finally:
            for rank in running.values():
                rank.kill()
                rank.join()
        return Outcome(code, *((Path(scratch) / name).read_text() for name in ("1", "2")))


def _rank(before, arguments, environment, scratch):
    os.environ.update({name: str(value) for name, value in environment.items()})
    os.chdir(environment.get("HOME", "."))
    for descriptor in (1, 2):
        os.dup2(os.open(f"{scratch}/{descriptor}", os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    for stream in (sys.stdout, sys.stderr):  # whole lines, which PYTHONUNBUFFERED would let the ranks interleave
        stream.reconfigure(line_buffering=True, write_through=False)
    if before:
        before()
    if arguments:
        main([str(argument) for argument in arguments])
