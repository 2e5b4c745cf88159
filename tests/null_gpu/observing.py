"""What a process on the null GPU can ask of it."""

import ctypes
import functools
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

# How each tally's calls appear in `Counts.by_name`. The other tallies count calls that are there already, or bytes.
PREFIXES = {"launches": "", "waits": "", "captured": "captured: ", "wrong_device": "wrong device: "}


@dataclass
class Counts:
    launches: int = 0  # kernels, library calls, collectives, memsets, copies and graphs, unless only captured
    waits: int = 0  # for a stream, an event or the device; synchronous copies; freeing device or pinned memory
    pageable_copies: int = 0
    graph_launches: int = 0
    captures: int = 0  # begun
    captured: int = 0  # nodes
    allocated_bytes: int = 0  # by cudaMalloc, whatever was freed
    wrong_device: int = 0  # calls that work on, or make a context on, another device than LOCAL_RANK
    by_name: Counter = field(default_factory=Counter)


class Node(NamedTuple):
    name: str
    stream: int  # numbered in the order of their creation
    detail: str  # "float16 1024" for a collective, "4096 bytes" for a copy or memset, a C++ kernel's full signature


@contextmanager
def counting():
    """Counts what all threads ask of the GPU. The counts are filled in when the block ends, and blocks may nest."""
    counts, before = Counts(), _totals()
    try:
        yield counts
    finally:
        for (tally, name), amount in (_totals() - before).items():
            setattr(counts, tally, getattr(counts, tally) + amount)
            if tally in PREFIXES:
                counts.by_name[PREFIXES[tally] + _readable(name)] += amount


def last_graph():
    """The nodes of the capture that began last, in the order in which they were recorded."""
    return [
        Node(_readable(name), int(stream), detail or (name if "(" in name else ""))
        for name, stream, detail in _table("null_gpu_last_graph")
    ]


def spoil_context(at_next_graph_launch=False):
    """As after an illegal address: every later call that needs the context fails, until the process ends."""
    _function("null_gpu_spoil_context" + "_at_next_graph_launch" * at_next_graph_launch)()


def is_loaded():
    return hasattr(ctypes.CDLL(None), "null_gpu_totals")


def _function(name, result=None):
    if not is_loaded():
        raise RuntimeError("This process has no null GPU. Start it with env=null_gpu.environment().")
    return ctypes.CFUNCTYPE(result)((name, ctypes.CDLL(None)))


def _table(function):
    return [line.split("\t") for line in _function(function, ctypes.c_char_p)().decode().splitlines()]


def _totals():
    totals = Counter()
    for tally, name, amount in _table("null_gpu_totals"):
        totals[tally, name] += int(amount)
    return totals


@functools.cache
def _readable(signature):
    """A C++ kernel's bare name and, since torch's are mostly generic loops, the operation that it was made for."""
    if "(" not in signature:
        return signature
    plain = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", signature)
    kernel, arguments = re.match(r"(\w*)(.*)", plain).groups()
    operations = re.findall(r"\w*(?:Functor|_functor|_kernel|Ops?\b)\w*", arguments)
    telling = [each for each in operations if not re.match(r"gpu_|ReduceOp|[AB]?(Unary|Binary)Functor", each)]
    return f"{kernel}<{telling[0]}>" if telling else kernel
