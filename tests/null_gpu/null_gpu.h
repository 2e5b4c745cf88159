// What the parts of the null GPU share. CUDA's own headers are included so that the compiler checks each signature.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>
#include <string>

namespace null_gpu {

// State that is never destroyed, since torch still calls CUDA while the process exits.
template <typename State>
State& lasting() {
    static State* state = new State;
    return *state;
}

// One lock guards all state. The functions declared below expect their caller to hold it.
inline std::unique_lock<std::mutex> lock() { return std::unique_lock(lasting<std::mutex>()); }

// errors.cpp
cudaError_t context_error();
void spoil_context();
cudaError_t remember_error(cudaError_t error);

// The frame of every call that needs a context: it fails once that is spoilt, and cudaGetLastError sees its failure.
template <typename Body>
cudaError_t in_context(Body body) {
    auto held = lock();
    return remember_error(context_error() ? context_error() : body());
}

// counts.cpp. Names are kept by address, which keeps a launch cheap, so they have to be literals or interned.
enum class Tally {
    launches, waits, pageable_copies, graph_launches, captures, captured, allocated_bytes, wrong_device,
};
void count(Tally tally, const char* name, long amount = 1);
const char* intern(const std::string& name);
std::string demangled(const char* name);

// devices.cpp
long setting(const char* variable, long otherwise);
int current_device();
int compute_capability();  // 90 for 9.0
size_t device_bytes();
void use_device(const char* call, int device = current_device());

// memory.cpp
cudaMemoryType memory_type(const void* address);
void move_bytes(void* to, const void* from, size_t bytes);

// streams.cpp
int stream_device(cudaStream_t stream);
int stream_number(cudaStream_t stream);

// Something for a stream to do.
struct Work {
    const char* name;
    std::string detail = "";
    std::function<void()> effect = nullptr;  // on memory or an event; kernels have none
};

// capture.cpp
cudaError_t submit(cudaStream_t stream, Work work);
cudaError_t refuse_if_capturing(cudaStream_t stream);
cudaError_t refuse_if_unsafe();

}  // namespace null_gpu

using namespace null_gpu;
