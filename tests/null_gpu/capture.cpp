// Stream capture and its rules, from the CUDA programming guide and cuda_runtime_api.h.
// torch's streams are all non-blocking, so the rules for blocking streams are left out.
#include "capture.h"

#include <algorithm>

namespace {

using CapturingStreams = std::map<cudaStream_t, Position>;

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Position* find_position(cudaStream_t stream) {
    auto found = lasting<CapturingStreams>().find(stream);
    return found == lasting<CapturingStreams>().end() ? nullptr : &found->second;
}

bool forbids_unsafe_calls(const Capture& capture) {
    if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
    if (capture.thread == std::this_thread::get_id()) return capture.mode != cudaStreamCaptureModeRelaxed;
    return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

template <typename Condition>
cudaError_t violate_each_capture(Condition forbids) {
    cudaError_t error = cudaSuccess;
    for (auto& [_, position] : lasting<CapturingStreams>()) {
        if (forbids(*position.capture)) error = violate(*position.capture, cudaErrorStreamCaptureUnsupported);
    }
    return error;
}

}  // namespace

Position null_gpu::position_of(cudaStream_t stream) {
    Position* position = find_position(stream);
    return position ? *position : Position{};
}

cudaError_t null_gpu::violate(Capture& capture, cudaError_t error) {
    capture.invalidated = true;
    return error;
}

// Does the work at once, or records it if the stream is capturing.
cudaError_t null_gpu::submit(cudaStream_t stream, Work work) {
    use_device(work.name, stream_device(stream));
    Position* position = find_position(stream);
    if (!position) {
        count(Tally::launches, work.name);
        if (work.effect) work.effect();
        return cudaSuccess;
    }
    Capture& capture = *position->capture;
    if (capture.invalidated) return cudaErrorStreamCaptureInvalidated;
    count(Tally::captured, work.name);
    int number = stream_number(stream);
    position->behind[number] = ++capture.recorded[number];
    capture.nodes->push_back({std::move(work), number});
    return cudaSuccess;
}

// For what a graph cannot hold, such as a wait for the stream.
cudaError_t null_gpu::refuse_if_capturing(cudaStream_t stream) {
    Position* position = find_position(stream);
    return position ? violate(*position->capture, cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

// For CUDA's "potentially unsafe" calls, such as cudaMalloc, which only the capture modes allow or forbid.
cudaError_t null_gpu::refuse_if_unsafe() { return violate_each_capture(forbids_unsafe_calls); }

// A wait for the device is a wait for its capturing streams, whatever the mode and the thread.
cudaError_t null_gpu::refuse_if_device_captures() {
    return violate_each_capture([](Capture& capture) { return stream_device(capture.origin) == current_device(); });
}

// `stream` waits for an event that was recorded at `event`. This is how streams fork from a capture and join it.
cudaError_t null_gpu::wait_for(cudaStream_t stream, const Position& event) {
    Position* own = find_position(stream);
    if (!event.capture || event.capture->ended) {
        if (own) return violate(*own->capture, cudaErrorStreamCaptureIsolation);
        return event.capture ? cudaErrorCapturedEvent : cudaSuccess;
    }
    if (event.capture->invalidated) return cudaErrorStreamCaptureInvalidated;
    if (is_legacy(stream)) return violate(*event.capture, cudaErrorStreamCaptureImplicit);
    if (!own) {
        lasting<CapturingStreams>()[stream] = event;
        return cudaSuccess;
    }
    if (own->capture != event.capture) {
        return violate(*own->capture, violate(*event.capture, cudaErrorStreamCaptureMerge));
    }
    for (auto [number, nodes] : event.behind) own->behind[number] = std::max(own->behind[number], nodes);
    return cudaSuccess;
}

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return in_context([&] {
        static unsigned long long captures = 0;
        if (is_legacy(stream)) return cudaErrorStreamCaptureUnsupported;
        if (find_position(stream)) return cudaErrorIllegalState;
        auto capture = std::make_shared<Capture>(Capture{++captures, stream, mode});
        capture->graph = new_graph(capture->nodes);
        lasting<CapturingStreams>()[stream] = {capture, {}};
        count(Tally::captures, "cudaStreamBeginCapture");
        return cudaSuccess;
    });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    return in_context([&] {
        *graph = nullptr;
        const Position end = position_of(stream);
        if (!end.capture) return cudaErrorIllegalState;
        Capture& capture = *end.capture;
        if (stream != capture.origin) return violate(capture, cudaErrorStreamCaptureUnmatched);
        if (capture.mode != cudaStreamCaptureModeRelaxed && capture.thread != std::this_thread::get_id()) {
            return violate(capture, cudaErrorStreamCaptureWrongThread);
        }
        capture.ended = true;
        std::erase_if(lasting<CapturingStreams>(), [](const auto& each) { return each.second.capture->ended; });
        if (capture.invalidated) return cudaErrorStreamCaptureInvalidated;
        if (end.behind != capture.recorded) return cudaErrorStreamCaptureUnjoined;
        *graph = capture.graph;
        return cudaSuccess;
    });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
    return in_context([&] {
        *status = cudaStreamCaptureStatusNone;
        if (Position* position = find_position(stream)) {
            const Capture& capture = *position->capture;
            *status = capture.invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
            if (id) *id = capture.id;
            if (graph) *graph = capture.graph;
            if (dependencies) *dependencies = 0;
        }
        return cudaSuccess;
    });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
}

}  // extern "C"
