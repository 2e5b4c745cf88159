// The devices, which are H100s in all but their compute capability, and their contexts.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "null_gpu.h"

namespace {

thread_local int selected_device = 0;
unsigned long devices_with_context = 0;  // a bit for each

int device_count() { return setting("NULL_GPU_COUNT", 1); }

cudaDeviceProp describe_device() {
    cudaDeviceProp device = {};
    strcpy(device.name, "Null GPU");
    device.major = compute_capability() / 10;
    device.minor = compute_capability() % 10;
    device.totalGlobalMem = device_bytes();
    device.l2CacheSize = 50 << 20;
    device.memoryBusWidth = 5120;
    device.multiProcessorCount = 132;
    device.warpSize = 32;
    device.maxBlocksPerMultiProcessor = 32;
    device.maxThreadsPerMultiProcessor = 2048;
    device.maxThreadsPerBlock = device.maxThreadsDim[0] = device.maxThreadsDim[1] = 1024;
    device.maxThreadsDim[2] = 64;
    device.maxGridSize[0] = 0x7fffffff;
    device.maxGridSize[1] = device.maxGridSize[2] = 0xffff;
    device.regsPerBlock = device.regsPerMultiprocessor = 64 << 10;
    device.sharedMemPerBlock = 48 << 10;
    device.sharedMemPerBlockOptin = 227 << 10;
    device.sharedMemPerMultiprocessor = 228 << 10;
    device.unifiedAddressing = 1;
    return device;
}

int device_attribute(cudaDeviceAttr attribute) {
    static const cudaDeviceProp device = describe_device();
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: return device.major;
        case cudaDevAttrComputeCapabilityMinor: return device.minor;
        case cudaDevAttrMultiProcessorCount: return device.multiProcessorCount;
        case cudaDevAttrWarpSize: return device.warpSize;
        case cudaDevAttrMaxThreadsPerBlock: return device.maxThreadsPerBlock;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return device.maxThreadsPerMultiProcessor;
        case cudaDevAttrMaxGridDimX: return device.maxGridSize[0];
        case cudaDevAttrMaxGridDimY: return device.maxGridSize[1];
        case cudaDevAttrMaxGridDimZ: return device.maxGridSize[2];
        case cudaDevAttrMaxRegistersPerBlock: return device.regsPerBlock;
        case cudaDevAttrMaxSharedMemoryPerBlock: return device.sharedMemPerBlock;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return device.sharedMemPerBlockOptin;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return device.sharedMemPerMultiprocessor;
        case cudaDevAttrGlobalMemoryBusWidth: return device.memoryBusWidth;
        case cudaDevAttrClockRate: return 1'980'000;
        case cudaDevAttrMemoryClockRate: return 2'619'000;
        default: return 0;
    }
}

template <typename Value, typename Answer>
CUresult driver_answer(Value* place, Answer answer) {
    *place = Value(answer);
    return CUDA_SUCCESS;
}

template <typename Value, typename Answer>
cudaError_t runtime_answer(Value* place, Answer answer) {
    *place = answer;
    return cudaSuccess;
}

}  // namespace

long null_gpu::setting(const char* variable, long otherwise) {
    const char* text = getenv(variable);
    return text && *text ? atol(text) : otherwise;
}

int null_gpu::current_device() { return selected_device; }

int null_gpu::compute_capability() {
    static const int capability = setting("NULL_GPU_CAPABILITY", 90);
    return capability;
}

size_t null_gpu::device_bytes() { return setting("NULL_GPU_MEMORY", 80L << 30); }

// On a real machine this makes a context, which takes hundreds of megabytes from the rank that owns the device.
void null_gpu::use_device(const char* call, int device) {
    static const int own_device = setting("LOCAL_RANK", 0);
    devices_with_context |= 1UL << device;
    if (device != own_device) count(Tally::wrong_device, call);
}

extern "C" {

cudaError_t cudaSetDevice(int device) {
    auto held = lock();
    if (device < 0 || device >= device_count()) return remember_error(cudaErrorInvalidDevice);
    selected_device = device;
    use_device(__func__);  // since CUDA 12, selecting a device makes its context
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) { return runtime_answer(device, selected_device); }
cudaError_t cudaGetDeviceCount(int* devices) { return runtime_answer(devices, device_count()); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) { return runtime_answer(device, describe_device()); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return runtime_answer(can, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return runtime_answer(version, CUDA_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return runtime_answer(version, CUDART_VERSION); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    return runtime_answer(value, device_attribute(attribute));
}

CUresult cuDriverGetVersion(int* version) { return driver_answer(version, CUDA_VERSION); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return driver_answer(device, ordinal); }
CUresult cuCtxGetDevice(CUdevice* device) { return driver_answer(device, selected_device); }
CUresult cuCtxGetCurrent(CUcontext* context) { return driver_answer(context, selected_device + 1L); }

// Triton enlarges any limit that it finds small.
CUresult cuCtxGetLimit(size_t* limit, CUlimit) { return driver_answer(limit, 1 << 30); }

// The driver and the runtime number attributes alike.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    return driver_answer(value, device_attribute(cudaDeviceAttr(attribute)));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    auto held = lock();
    use_device(__func__, device);
    return driver_answer(context, device + 1L);
}

// torch asks this so as not to make a context when it goes back to a device that a thread never chose.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
    auto held = lock();
    *flags = 0;
    return driver_answer(active, devices_with_context >> device & 1);
}

// This library is preloaded, so a search of the whole process finds its functions first.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

}  // extern "C"
