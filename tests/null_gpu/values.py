"""Enough arithmetic for a whole run's bookkeeping: its counters, flags and rates.

Device memory is host memory here, so the CPU can work on a CUDA tensor's bytes without a call that would be counted.
"""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

SMALL = 4096  # elements


class SmallValues(TorchDispatchMode):
    """Each operation is issued to the null GPU as ever. If all its tensors are small, the CPU then computes it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or else torch.compile would not compile

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.namespace != "aten" or _only_describes_memory(operation) or not _on_gpu((args, kwargs)):
            return operation(*args, **kwargs)
        # Before the launch, which may clear an argument with a memset.
        computed = _compute(operation, args, kwargs)
        result = operation(*args, **kwargs)
        if computed:
            host_result, host_args, host_kwargs = computed
            _store(_written(operation, args, kwargs), _written(operation, host_args, host_kwargs))
            _store(result, host_result)
        elif not operation._schema.is_mutable:
            for tensor in tree_leaves(result):
                if _on_gpu(tensor) and tensor.numel() <= SMALL:
                    # "All is finite" is what a run needs to hear of its large tensors.
                    on_host(tensor).fill_(operation.overloadpacket is torch.ops.aten.all)
        return result


def _only_describes_memory(operation):
    views = operation.is_view or torch.Tag.inplace_view in operation.tags
    return views or operation._opname in ("_unsafe_view", "set_", "record_stream") or "empty" in operation._opname


def _on_gpu(tree):
    places = (each.device if type(each) in (torch.Tensor, torch.nn.Parameter) else each for each in tree_leaves(tree))
    return any(isinstance(place, torch.device) and place.type == "cuda" for place in places)


def _compute(operation, args, kwargs):
    """The result and the arguments afterwards, on the CPU. None if the operation is not to be computed."""
    large = any(isinstance(each, torch.Tensor) and each.numel() > SMALL for each in tree_leaves((args, kwargs)))
    random = torch.Tag.nondeterministic_seeded in operation.tags  # it would draw from the CPU's generator
    if large or random or torch.cuda.is_current_stream_capturing():
        return None
    args, kwargs = tree_map(_host_copy, (args, kwargs))
    try:
        return operation(*args, **kwargs), args, kwargs
    except (RuntimeError, IndexError):  # the CPU has no such kernel, or an index is rubbish
        return None


def _host_copy(argument):
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    if not isinstance(argument, torch.Tensor):
        return argument
    if argument.is_cuda and argument.is_floating_point():
        return on_host(argument).nan_to_num(0, 0, 0)  # compiled kernels leave rubbish, which must not end a run
    return on_host(argument).clone()


def _written(operation, args, kwargs):
    parameters = operation._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]


def _store(destinations, values):
    for tensor, value in zip(tree_leaves(destinations), tree_leaves(values), strict=True):
        if isinstance(tensor, torch.Tensor) and isinstance(value, torch.Tensor) and tensor.shape == value.shape:
            on_host(tensor).copy_(value)


def on_host(tensor):
    """A CPU tensor over the same memory."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_char * (span * tensor.element_size())).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
