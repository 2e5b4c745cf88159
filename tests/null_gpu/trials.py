"""Work with and without planted faults, for test_null_gpu.py to judge. Prints what the null GPU made of it as JSON."""

import ctypes
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import nn

import null_gpu

DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
HOST_TO_DEVICE = 1  # of cudaMemcpyKind


@triton.jit
def triton_kernel(values):
    tl.store(values, 1)


def counted(work):
    with null_gpu.counting() as counts:
        work()
    return vars(counts)


def error_of(work):
    try:
        work()
    except RuntimeError as error:
        return str(error).splitlines()[0].removeprefix("CUDA error: ")
    return None


def in_thread(work):
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=[DEVICE]) as pool:
        pool.submit(work).result()


def known_work():
    matrix, copy, images = (torch.ones(shape, device=DEVICE) for shape in [(8, 8), (8, 8), (2, 2, 3, 3)])

    def work():
        matrix.add_(matrix).add_(matrix)
        in_thread(lambda: matrix.add_(matrix))
        copy.copy_(matrix @ matrix)
        nn.functional.conv2d(images, images)
        dist.all_reduce(matrix)
        triton_kernel[(1,)](matrix)

    work()  # cuBLAS's workspace is allocated at its first use
    return counted(work)


def host_traffic():
    value, pinned = torch.ones(1, device=DEVICE), torch.ones(1).pin_memory()
    torch.cuda.empty_cache()
    kinds = {
        "item": value.item,
        "device": torch.cuda.synchronize,
        "event": torch.cuda.current_stream().record_event().synchronize,
        "pageable": lambda: value.copy_(torch.ones(1), non_blocking=True),
        "pinned": lambda: value.copy_(pinned, non_blocking=True),
        "allocate": lambda: torch.empty(64 << 20, dtype=torch.uint8, device=DEVICE),
        "free": torch.cuda.empty_cache,
    }
    return {name: counted(work) for name, work in kinds.items()}


def training_graph():
    layers = [nn.Conv2d(8, 256, 3), nn.BatchNorm2d(256), nn.Dropout(), nn.Conv2d(256, 256, 3), nn.Conv2d(256, 256, 3)]
    network = nn.Sequential(*layers).to(DEVICE, torch.half)
    network[1].float().requires_grad_(False)  # cuDNN's batch norm wants fp32 weights
    ddp = nn.parallel.DistributedDataParallel(network, bucket_cap_mb=1)
    images, gathered = torch.ones(2, 8, 9, 9, dtype=torch.half, device=DEVICE), torch.ones(2, device=DEVICE)

    def step():
        loss = ddp(images).float().mean()
        loss.backward()
        triton_kernel[(1,)](gathered)
        dist.all_gather_into_tensor(gathered, loss.detach()[None], async_op=True).wait()

    for _ in range(11):  # DDP times its first ten steps, with waits
        step()
    graph, sharing = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    with null_gpu.counting() as capture:
        graph.capture_begin(capture_error_mode="thread_local")
        start.record()
        step()
        end.record()
        graph.capture_end()
    nodes = null_gpu.last_graph()
    sharing.capture_begin(graph.pool(), capture_error_mode="thread_local")
    step()
    sharing.capture_end()
    return {
        "capture": vars(capture),
        "nodes": nodes,
        "replay": counted(graph.replay),
        "milliseconds": start.elapsed_time(end),
        "parameters": sum(each.numel() for each in network.parameters() if each.requires_grad),
    }


def capture_rules():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    value, pinned, outside = torch.ones(1, device=DEVICE), torch.ones(1).pin_memory(), side.record_event()

    def fork():
        side.wait_stream(main)
        with torch.cuda.stream(side):
            value.add_(1)

    def upload(source):
        """Not through torch, which has a check of its own."""
        addresses = (ctypes.c_void_p(each.data_ptr()) for each in (value, source))
        if code := runtime.cudaMemcpyAsync(*addresses, ctypes.c_size_t(source.nbytes), HOST_TO_DEVICE, stream):
            raise RuntimeError(runtime.cudaGetErrorString(code).decode())

    def errors(work, mode="thread_local"):
        """Of the work, and of ending the capture. Without torch's graphs, whose pools a failure leaves open."""
        assert not runtime.cudaStreamBeginCapture(stream, ["global", "thread_local", "relaxed"].index(mode))
        value.add_(1)
        own = error_of(work)
        code = runtime.cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
        assert (runtime.cudaGetLastError(), runtime.cudaGetLastError()) == (code, 0)
        return own, runtime.cudaGetErrorString(code).decode() if code else None

    runtime, stream = ctypes.CDLL(None), ctypes.c_void_p(main.cuda_stream)
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    return {
        "joined stream": errors(lambda: (fork(), main.wait_stream(side))),
        "unjoined stream": errors(fork),
        "work after the join": errors(lambda: (fork(), main.wait_stream(side), fork())),
        "stream wait": errors(main.synchronize, "relaxed"),
        "stream query": errors(main.query, "relaxed"),
        "device wait": errors(lambda: in_thread(torch.cuda.synchronize)),
        "event query": errors(lambda: main.record_event().query()),
        "pageable copy": errors(lambda: upload(torch.ones(1))),
        "pinned copy": errors(lambda: upload(pinned)),
        "outside event": errors(lambda: main.wait_event(outside)),
        "legacy stream": errors(lambda: torch.cuda.default_stream().wait_stream(main)),
        "own thread waits elsewhere, thread_local": errors(side.synchronize),
        "own thread waits elsewhere, relaxed": errors(side.synchronize, "relaxed"),
        "other thread waits elsewhere, thread_local": errors(lambda: in_thread(side.synchronize)),
        "other thread waits elsewhere, global": errors(lambda: in_thread(side.synchronize), "global"),
    }


def values():
    source, target = torch.tensor([1, 2, 3], device=DEVICE), torch.tensor([0, 0, 0], device=DEVICE)
    seen = {"round trip": source.tolist(), "gathered": [None, None]}
    dist.all_gather_object(seen["gathered"], "mine")
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    target.copy_(source)
    graph.capture_end()
    seen["after capture"] = target.tolist()
    graph.replay()
    seen["after replay"] = target.tolist()
    seen["not computed"] = source.add_(1).tolist()
    with null_gpu.small_values():
        seen["computed"] = (2 * source).add_(1).tolist()
    return seen


def devices():
    return {
        "own": counted(lambda: torch.ones(1, device=DEVICE)),
        "other": counted(lambda: torch.ones(1, device="cuda:0")),
    }


def spoilt_context():
    value, graph = torch.ones(1, device=DEVICE), torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    value.add_(1)
    graph.capture_end()
    null_gpu.spoil_context(at_next_graph_launch=True)
    return [error_of(work) for work in (value.item, graph.replay, torch.cuda.synchronize, lambda: value.add_(1))]


def join_group():
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("nccl", store=next(dist.rendezvous("env://"))[0], device_id=DEVICE, **place)


def sound():
    torch.cuda.set_stream(torch.cuda.Stream())
    join_group()
    seen = {trial.__name__: trial() for trial in (known_work, host_traffic, training_graph, values)}
    dist.destroy_process_group()  # its watchdog queries events, which would break a global capture
    return seen | {trial.__name__: trial() for trial in (capture_rules, devices, spoilt_context)}


def broken():
    seen = {"kernel": error_of(lambda: torch.ones(1, device=DEVICE))}
    try:
        join_group()
    except dist.DistBackendError as error:
        seen["nccl"] = str(error)
    return seen


if __name__ == "__main__":
    torch.cuda.set_device(DEVICE)
    null_gpu.imagine_peers()
    print(json.dumps({"sound": sound, "broken": broken}[sys.argv[1]]()), flush=True)
    os._exit(0)  # torch may abort when it frees things in a spoilt context
