// Device and pinned memory, both of which are host memory here. Copies and memsets really happen.
#include <sys/mman.h>

#include <climits>
#include <cstring>
#include <map>

#include "null_gpu.h"

namespace {

struct Allocation {
    size_t bytes;
    cudaMemoryType type;
    int device;
};

using Allocations = std::map<const char*, Allocation>;  // by first address

const Allocation* allocation_at(const void* address) {
    auto& all = lasting<Allocations>();
    auto found = all.upper_bound(static_cast<const char*>(address));
    if (found == all.begin()) return nullptr;
    --found;
    return address < found->first + found->second.bytes ? &found->second : nullptr;
}

size_t free_bytes() {
    size_t left = device_bytes();
    for (const auto& [_, each] : lasting<Allocations>()) {
        if (each.type == cudaMemoryTypeDevice && each.device == current_device()) left -= each.bytes;
    }
    return left;
}

cudaError_t allocate(const char* call, void** address, size_t bytes, cudaMemoryType type) {
    use_device(call);
    if (auto error = refuse_if_unsafe()) return error;
    *address = nullptr;
    if (!bytes) return cudaSuccess;
    if (type == cudaMemoryTypeDevice && bytes > free_bytes()) return cudaErrorMemoryAllocation;
    // Pages that nothing touches cost nothing, so a real batch fits on a small machine.
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
    lasting<Allocations>()[static_cast<char*>(start)] = {bytes, type, current_device()};
    if (type == cudaMemoryTypeDevice) count(Tally::allocated_bytes, call, bytes);
    *address = start;
    return cudaSuccess;
}

cudaError_t release(const char* call, void* address) {
    if (auto error = refuse_if_unsafe()) return error;
    if (!address) {
        use_device(call);  // freeing nothing is the customary way to make a context
        return cudaSuccess;
    }
    auto entry = lasting<Allocations>().extract(static_cast<char*>(address));
    if (!entry) return cudaErrorInvalidValue;
    count(Tally::waits, call);
    munmap(address, entry.mapped().bytes);
    return cudaSuccess;
}

bool worth_touching(size_t bytes) {
    static const size_t limit = setting("NULL_GPU_COPY_LIMIT", LONG_MAX);
    return bytes <= limit;
}

const char* copy_name(cudaMemoryType to, cudaMemoryType from) {
    if (from == cudaMemoryTypeUnregistered) return "copy from pageable memory";
    if (to == cudaMemoryTypeUnregistered) return "copy to pageable memory";
    if (from == cudaMemoryTypeHost) return "copy from pinned memory";
    return to == cudaMemoryTypeHost ? "copy to pinned memory" : "copy on the device";
}

cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
    if (!bytes) return cudaSuccess;
    cudaMemoryType to_type = memory_type(to), from_type = memory_type(from);
    const char* name = copy_name(to_type, from_type);
    if (to_type == cudaMemoryTypeUnregistered || from_type == cudaMemoryTypeUnregistered) {
        if (auto error = refuse_if_capturing(stream)) return error;
        count(Tally::pageable_copies, name);
    }
    auto effect = [=] {
        // A graph can outlive the memory that it was captured with.
        if (memory_type(to) != to_type || memory_type(from) != from_type) return spoil_context();
        move_bytes(to, from, bytes);
    };
    return submit(stream, {name, std::to_string(bytes) + " bytes", effect});
}

cudaError_t fill(void* address, int value, size_t bytes, cudaStream_t stream) {
    if (!bytes) return cudaSuccess;
    auto effect = [=] {
        if (!allocation_at(address)) return spoil_context();
        if (worth_touching(bytes)) memset(address, value, bytes);
    };
    return submit(stream, {"memset", std::to_string(bytes) + " bytes", effect});
}

}  // namespace

cudaMemoryType null_gpu::memory_type(const void* address) {
    const Allocation* allocation = allocation_at(address);
    return allocation ? allocation->type : cudaMemoryTypeUnregistered;
}

void null_gpu::move_bytes(void* to, const void* from, size_t bytes) {
    if (to != from && worth_touching(bytes)) memmove(to, from, bytes);
}

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
    return in_context([&] { return allocate("cudaMalloc", address, bytes, cudaMemoryTypeDevice); });
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
    return in_context([&] { return allocate("cudaHostAlloc", address, bytes, cudaMemoryTypeHost); });
}

cudaError_t cudaFree(void* address) {
    return in_context([&] { return release("cudaFree", address); });
}

cudaError_t cudaFreeHost(void* address) {
    return in_context([&] { return release("cudaFreeHost", address); });
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
    return in_context([&] {
        use_device("cudaHostRegister");
        if (auto error = refuse_if_unsafe()) return error;
        lasting<Allocations>()[static_cast<char*>(address)] = {bytes, cudaMemoryTypeHost, current_device()};
        return cudaSuccess;
    });
}

cudaError_t cudaHostUnregister(void* address) {
    return in_context([&] {
        return lasting<Allocations>().erase(static_cast<char*>(address)) ? cudaSuccess
                                                                         : cudaErrorHostMemoryNotRegistered;
    });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    return in_context([&] {
        use_device("cudaMemGetInfo");
        *free = free_bytes();
        *total = device_bytes();
        return cudaSuccess;
    });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    return in_context([&] { return copy(to, from, bytes, stream); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
    return in_context([&] { return copy(to, from, bytes, stream); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
    return in_context([&] {
        if (auto error = refuse_if_unsafe()) return error;
        count(Tally::waits, "cudaMemcpy");
        return copy(to, from, bytes, cudaStreamLegacy);
    });
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows,
                              cudaMemcpyKind, cudaStream_t stream) {
    auto effect = [=] {
        if (!worth_touching(width * rows)) return;
        for (size_t row = 0; row < rows; ++row) {
            memmove(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width);
        }
    };
    Work work = {"copy of rows", std::to_string(width * rows) + " bytes", effect};
    return in_context([&] { return submit(stream, work); });
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
    return in_context([&] { return fill(address, value, bytes, stream); });
}

cudaError_t cudaMemset(void* address, int value, size_t bytes) {
    return cudaMemsetAsync(address, value, bytes, cudaStreamLegacy);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    auto held = lock();
    *attributes = {};
    if (const Allocation* allocation = allocation_at(address)) {
        attributes->type = allocation->type;
        attributes->device = allocation->device;
        attributes->devicePointer = const_cast<void*>(address);
        if (allocation->type == cudaMemoryTypeHost) attributes->hostPointer = attributes->devicePointer;
    }
    return cudaSuccess;
}

// Triton asks for the device's address of each argument, and so refuses tensors in pageable memory.
CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute attribute, CUdeviceptr address) {
    auto held = lock();
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
    if (!allocation_at(reinterpret_cast<void*>(address))) return CUDA_ERROR_INVALID_VALUE;
    *static_cast<CUdeviceptr*>(answer) = address;
    return CUDA_SUCCESS;
}

}  // extern "C"
