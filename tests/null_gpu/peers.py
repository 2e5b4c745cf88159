"""One real process as any rank of a larger world."""

import functools
import os

import torch.distributed as dist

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
    store, place = _AnsweringStore(), {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group = functools.partial(dist.init_process_group, store=store, **place)
    # What another rank would send is taken to be what this one holds.
    dist.broadcast_object_list = lambda *args, **kwargs: None
