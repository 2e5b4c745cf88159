// NCCL without peers: a collective hands each rank its own data back, and an all-gather a copy for every rank.

// nccl.h would include the headers of the small floats, which need others that torch's wheels lack.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include <unistd.h>

#include <cstdio>

#include "capture.h"

struct ncclComm {
    int ranks;
    int rank;
};

namespace {

struct ElementType {
    const char* name;  // torch's
    size_t bytes;
};

// In the order of ncclDataType_t.
const ElementType ELEMENT_TYPES[] = {
    {"int8", 1},    {"uint8", 1},   {"int32", 4},   {"uint32", 4},   {"int64", 8},         {"uint64", 8},
    {"float16", 2}, {"float32", 4}, {"float64", 8}, {"bfloat16", 2}, {"float8_e4m3fn", 1}, {"float8_e5m2", 1},
};

bool start_fails() { return setting("NULL_GPU_NCCL_ERROR", 0); }

ncclResult_t collective(const char* name, const void* from, void* to, size_t elements, ncclDataType_t type,
                        cudaStream_t stream, int copies = 1) {
    size_t bytes = elements * ELEMENT_TYPES[type].bytes;
    auto effect = [=] {
        if (bytes && !(memory_type(from) && memory_type(to))) return spoil_context();
        for (int slot = 0; slot < copies; ++slot) move_bytes(static_cast<char*>(to) + slot * bytes, from, bytes);
    };
    std::string detail = ELEMENT_TYPES[type].name + (" " + std::to_string(elements));
    return in_context([&] { return submit(stream, {name, detail, effect}); }) ? ncclUnhandledCudaError : ncclSuccess;
}

// The real library waits until every graph that holds one of its collectives has been destroyed.
ncclResult_t shut_down(const char* name) {
    if (!graphs_with_collectives()) return ncclSuccess;
    fprintf(stderr, "%s would wait for ever, since a graph still holds a collective.\n", name);
    _exit(97);
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
    if (result == ncclSuccess) return "no error";
    if (result == ncclSystemError) return "unhandled system error (run with NCCL_DEBUG=INFO for details)";
    return "unhandled cuda error (run with NCCL_DEBUG=INFO for details)";
}

const char* ncclGetLastError(ncclComm_t) {
    return start_fails() ? "Error while creating shared memory segment /dev/shm/nccl-Zq3x1a (size 9637888)" : "";
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId, int rank) {
    if (start_fails()) return ncclSystemError;
    auto held = lock();
    use_device(__func__);
    *communicator = new ncclComm{ranks, rank};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank, ncclConfig_t*) {
    return ncclCommInitRank(communicator, ranks, id, rank);
}

// The new group is taken to have all the ranks.
ncclResult_t ncclCommSplit(ncclComm_t whole, int, int, ncclComm_t* part, ncclConfig_t*) {
    *part = new ncclComm(*whole);
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return shut_down(__func__); }

ncclResult_t ncclCommDestroy(ncclComm_t) { return shut_down(__func__); }

ncclResult_t ncclCommAbort(ncclComm_t) { return shut_down(__func__); }

ncclResult_t ncclCommCount(ncclComm_t communicator, int* ranks) {
    *ranks = communicator->ranks;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) {
    *rank = communicator->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclAllReduce(const void* from, void* to, size_t elements, ncclDataType_t type, ncclRedOp_t, ncclComm_t,
                           cudaStream_t stream) {
    return collective(__func__, from, to, elements, type, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t elements, ncclDataType_t type, ncclRedOp_t, int, ncclComm_t,
                        cudaStream_t stream) {
    return collective(__func__, from, to ? to : const_cast<void*>(from), elements, type, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t elements, ncclDataType_t type, ncclRedOp_t,
                               ncclComm_t communicator, cudaStream_t stream) {
    auto own_part = static_cast<const char*>(from) + communicator->rank * elements * ELEMENT_TYPES[type].bytes;
    return collective(__func__, own_part, to, elements, type, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t elements, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
    return collective(__func__, from, to, elements, type, stream, communicator->ranks);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t elements, ncclDataType_t type, int, ncclComm_t,
                           cudaStream_t stream) {
    return collective(__func__, from ? from : to, to, elements, type, stream);
}

ncclResult_t ncclBcast(void* data, size_t elements, ncclDataType_t type, int root, ncclComm_t communicator,
                       cudaStream_t stream) {
    return ncclBroadcast(data, data, elements, type, root, communicator, stream);
}

}  // extern "C"
