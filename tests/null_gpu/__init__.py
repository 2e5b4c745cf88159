"""A GPU that computes nothing and counts, so that the real torch runs its CUDA code on a machine without one.

The C++ files here make a library that is preloaded in place of CUDA's runtime and driver, cuDNN, cuBLAS and NCCL:

    subprocess.run([sys.executable, "script.py"], env=null_gpu.environment())

and in that script:

    with null_gpu.counting() as counts:
        step()
    assert counts.waits == 0, counts.by_name

`python -m null_gpu train ...`, with this folder's parent on the path, runs the product's command line on it.

Copies and memsets really happen, and again at each launch of a graph that holds them. Whatever a kernel would have
written is rubbish. Breaking a rule of stream capture gives CUDA's error, by the documented rules and one more: a
capture may not copy to or from pageable memory. Shutting NCCL down under a graph that holds a collective, which would
hang, ends the process with status 97.

It shows nothing of numerics, of the device's speed, of races between streams or of kernels' use of memory. Events
give the host's time, cuDNN has one engine and no workspace, no data passes between ranks, and DALI does not run.

Give pytest `--assert=plain` on it. Printing a CUDA tensor goes by a count that is rubbish, and can take all the memory.
"""

from null_gpu.building import environment, unavailable
from null_gpu.observing import Counts, Node, counting, is_loaded, last_graph, spoil_context
from null_gpu.trusting import trust_fast_paths, trust_the_loader

__all__ = [
    "Counts",
    "Node",
    "counting",
    "environment",
    "imagine_peers",
    "is_loaded",
    "last_graph",
    "small_values",
    "spoil_context",
    "trust_fast_paths",
    "trust_the_loader",
    "unavailable",
]


def small_values():
    """A block in which this thread's operations on small CUDA tensors give true results, except under capture.

    Other small results are zeros, and NaN and infinity are read as zero. A graph's launch computes nothing. This
    slows the host and can change torch's choice of kernels, so count and time without it.
    """
    from null_gpu.values import SmallValues

    return SmallValues()


def imagine_peers():
    """From now on, this process joins a group as rank $RANK of $WORLD_SIZE, and no other rank has to exist."""
    from null_gpu import peers

    peers.imagine_peers()
