// Kernels: torch's own through the runtime, and those that Triton and NVRTC compile through the driver.
#include <unordered_map>

#include "null_gpu.h"

namespace {

using KernelNames = std::unordered_map<const void*, const char*>;  // by the address of the kernel's host stub

constexpr int OLDEST_CAPABILITY = 75;  // that CUDA 13 compiles for
constexpr int THREADS_PER_BLOCK = 1024, REGISTERS_PER_THREAD = 32, BLOCKS_PER_MULTIPROCESSOR = 4;

// The compiler turns kernel<<<...>>>() into a push of these, and the host stub pops them.
thread_local cudaLaunchConfig_t pushed;

cudaError_t launch_built_in(const void* stub, cudaStream_t stream) {
    return in_context([&] {
        if (compute_capability() < OLDEST_CAPABILITY) return cudaErrorNoKernelImageForDevice;
        const char* name = lasting<KernelNames>()[stub];
        return submit(stream, {name ? name : "unnamed kernel"});
    });
}

// The driver's handle for a kernel is its name. The driver's errors do not reach cudaGetLastError.
CUresult launch_loaded(CUfunction kernel, CUstream stream) {
    auto held = lock();
    return CUresult(context_error() ? context_error() : submit(stream, {reinterpret_cast<const char*>(kernel)}));
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

void __cudaRegisterFunction(void**, const char* stub, char*, const char* name) {
    auto held = lock();
    lasting<KernelNames>()[stub] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    pushed = {grid, block, shared_bytes, stream, nullptr, 0};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
    *grid = pushed.gridDim;
    *block = pushed.blockDim;
    *shared_bytes = pushed.dynamicSmemBytes;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
    *kernel = stub;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
    return launch_built_in(kernel, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
    return launch_built_in(kernel, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
    return launch_built_in(kernel, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* kernel, void**) {
    return launch_built_in(kernel, configuration->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->maxThreadsPerBlock = THREADS_PER_BLOCK;
    attributes->numRegs = REGISTERS_PER_THREAD;
    attributes->binaryVersion = attributes->ptxVersion = compute_capability();
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
    *blocks = BLOCKS_PER_MULTIPROCESSOR;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    *blocks = BLOCKS_PER_MULTIPROCESSOR;
    return cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
    static char any_module;
    auto held = lock();
    use_device("cuModuleLoad");
    *module = reinterpret_cast<CUmodule>(&any_module);
    return CUresult(context_error());
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
    auto held = lock();
    *kernel = reinterpret_cast<CUfunction>(const_cast<char*>(intern(name)));
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
    *value = 0;
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = THREADS_PER_BLOCK;
    if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = REGISTERS_PER_THREAD;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
    return launch_loaded(kernel, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* configuration, CUfunction kernel, void**, void**) {
    return launch_loaded(kernel, configuration->hStream);
}

}  // extern "C"
