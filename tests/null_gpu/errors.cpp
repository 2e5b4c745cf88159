// Each thread's last error, and the sticky error that ends a context.
#include <dlfcn.h>

#include <utility>

#include "null_gpu.h"

namespace {

bool spoilt = false;
thread_local cudaError_t last_error = cudaSuccess;

// The real runtime can name and describe errors without a driver.
const char* ask_real_runtime(const char* function, cudaError_t error) {
    static void* runtime = dlopen(REAL_RUNTIME, RTLD_LAZY);
    return reinterpret_cast<const char* (*)(cudaError_t)>(dlsym(runtime, function))(error);
}

}  // namespace

cudaError_t null_gpu::context_error() { return spoilt ? cudaErrorIllegalAddress : cudaSuccess; }

void null_gpu::spoil_context() { spoilt = true; }

cudaError_t null_gpu::remember_error(cudaError_t error) {
    if (error) last_error = error;
    return error;
}

extern "C" {

void null_gpu_spoil_context() {
    auto held = lock();
    spoil_context();
}

cudaError_t cudaPeekAtLastError() {
    auto held = lock();
    return spoilt ? context_error() : last_error;
}

cudaError_t cudaGetLastError() {
    auto held = lock();
    return spoilt ? context_error() : std::exchange(last_error, cudaSuccess);
}

const char* cudaGetErrorName(cudaError_t error) { return ask_real_runtime(__func__, error); }

const char* cudaGetErrorString(cudaError_t error) { return ask_real_runtime(__func__, error); }

// The driver and the runtime number their errors alike.
CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = cudaGetErrorString(cudaError_t(error));
    return CUDA_SUCCESS;
}

}  // extern "C"
