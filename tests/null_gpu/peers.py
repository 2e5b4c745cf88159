"""One real process as any rank of a larger world, or several that exchange their small values."""

import functools

import torch
import torch.distributed as dist

from null_gpu.values import SMALL, on_host

NCCL_ID_BYTES = 128


class _AnsweringStore(dist.Store):
    """Never waits. All that a rank reads and has not written is the id that rank 0 makes for NCCL."""

    def __init__(self):
        super().__init__()
        self._values = {}

    def set(self, key, value):
        self._values[key] = value

    def get(self, key):
        return self._values.get(key, bytes(NCCL_ID_BYTES))

    def check(self, keys):
        return all(key in self._values for key in keys)


def imagine_peers():
    store = _AnsweringStore()
    dist.rendezvous = lambda *args, **kwargs: iter([(store, None, None)])
    dist.PrefixStore = lambda prefix, store: store
    # What another rank would send is taken to be what this one holds.
    dist.broadcast_object_list = lambda *args, **kwargs: None


def connect_peers():
    """Gloo carries Python objects and small sums between the ranks, which is what a run's bookkeeping needs."""
    gloo = functools.cache(lambda: dist.new_group(backend="gloo"))
    all_reduce, broadcast_objects, gather_objects = dist.all_reduce, dist.broadcast_object_list, dist.all_gather_object

    def reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        work = all_reduce(tensor, op, group, async_op)
        if tensor.numel() <= SMALL and not (async_op or torch.cuda.is_current_stream_capturing()):
            all_reduce(on_host(tensor), op, gloo())
        return work

    dist.all_reduce = reduce
    dist.broadcast_object_list = lambda objects, group, group_src: broadcast_objects(objects, group_src, gloo())
    dist.all_gather_object = lambda results, own, group: gather_objects(results, own, gloo())
