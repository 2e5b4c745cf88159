// cuBLAS and cuBLASLt. Their headers need others that torch's wheels lack, so the few types are spelt out here.
#include "null_gpu.h"

namespace {

enum BlasStatus { BLAS_SUCCESS = 0, BLAS_NOT_INITIALIZED = 1, BLAS_EXECUTION_FAILED = 13 };

struct BlasHandle {
    cudaStream_t stream = nullptr;
};

struct BlasHeuristic {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    BlasStatus status;
};

using Unused = const void*;

BlasStatus multiply(cudaStream_t stream, const char* name) {
    return in_context([&] { return submit(stream, {name}); }) ? BLAS_EXECUTION_FAILED : BLAS_SUCCESS;
}

}  // namespace

extern "C" {

// The generated stand-ins for functions that do work end here.
int null_gpu_cublas_work(void* handle, const char* name) {
    return multiply(static_cast<BlasHandle*>(handle)->stream, name);
}

// The real one allocates, so a thread's first use of cuBLAS cannot be in its own capture.
int cublasCreate_v2(void** handle) {
    if (in_context(refuse_if_unsafe)) return BLAS_NOT_INITIALIZED;
    *handle = new BlasHandle;
    return BLAS_SUCCESS;
}

int cublasSetStream_v2(void* handle, cudaStream_t stream) {
    static_cast<BlasHandle*>(handle)->stream = stream;
    return BLAS_SUCCESS;
}

int cublasLtMatmulAlgoGetHeuristic(Unused, Unused, Unused, Unused, Unused, Unused, Unused, int, void* results,
                                   int* found) {
    *static_cast<BlasHeuristic*>(results) = {};
    *found = 1;
    return BLAS_SUCCESS;
}

int cublasLtMatmul(Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused,
                   Unused, Unused, size_t, cudaStream_t stream) {
    return multiply(stream, __func__);
}

}  // extern "C"
