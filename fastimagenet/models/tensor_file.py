"""The bytes of a safetensors file, as pieces that can be written without a copy and without holding the GIL.

The library's `save` holds the GIL while it copies everything, and so does much of `save_file` before version 0.8. From
0.8, `save_file` goes through a randomly named file that only its owner can read and that a kill leaves behind. Neither
reports a full disk as an `OSError`. Tests compare these bytes with the library's, and the library reads them.
"""

import json

import torch

# In the library's order, which keeps every tensor aligned.
DTYPE_NAMES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
ALIGNMENT = 8


def file_pieces(tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> list[memoryview]:
    """Return the header and then each tensor's own memory. The tensors are on the CPU."""
    order = list(DTYPE_NAMES)
    entries: dict[str, object] = {"__metadata__": metadata}
    pieces, offset = [], 0
    for name in sorted(tensors, key=lambda name: (order.index(tensors[name].dtype), name)):
        tensor = tensors[name]
        span = [offset, offset + tensor.nbytes]
        entries[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        pieces.append(tensor.numpy().ravel().data)
        offset += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % ALIGNMENT)
    return [memoryview(len(header).to_bytes(8, "little") + header), *pieces]
