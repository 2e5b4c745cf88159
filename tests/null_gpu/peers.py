"""One real process as any rank of a larger world."""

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
    store = _AnsweringStore()
    dist.rendezvous = lambda *args, **kwargs: iter([(store, None, None)])
    dist.PrefixStore = lambda prefix, store: store
    # What another rank would send is taken to be what this one holds.
    dist.broadcast_object_list = lambda *args, **kwargs: None
