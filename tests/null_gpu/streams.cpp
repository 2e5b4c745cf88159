// Streams and events. Work is finished as soon as it is issued, so a wait is only counted.
#include <chrono>
#include <optional>

#include "capture.h"

struct CUstream_st {
    int number;
    int device;
    int priority;
};

struct CUevent_st {
    using Time = std::optional<std::chrono::steady_clock::time_point>;

    std::shared_ptr<Time> time = std::make_shared<Time>();  // shared with graphs, which may outlive the event
    Position position = {};
};

namespace {

bool is_built_in(cudaStream_t stream) { return is_legacy(stream) || stream == cudaStreamPerThread; }

cudaError_t observe_stream(const char* call, cudaStream_t stream) {
    use_device(call, stream_device(stream));
    if (auto error = refuse_if_capturing(stream)) return error;
    return refuse_if_unsafe();
}

cudaError_t observe_event(cudaEvent_t event) {
    if (event->position.capture) return violate(*event->position.capture, cudaErrorCapturedEvent);
    return refuse_if_unsafe();
}

cudaError_t count_wait(const char* call, cudaError_t refusal) {
    if (!refusal) count(Tally::waits, call);
    return refusal;
}

}  // namespace

int null_gpu::stream_device(cudaStream_t stream) { return is_built_in(stream) ? current_device() : stream->device; }

int null_gpu::stream_number(cudaStream_t stream) { return is_built_in(stream) ? 0 : stream->number; }

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
    return in_context([&] {
        static int streams = 0;
        use_device("cudaStreamCreate");
        *stream = new CUstream_st{++streams, current_device(), priority};
        return cudaSuccess;
    });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, cudaStreamDefault); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
    *priority = is_built_in(stream) ? 0 : stream->priority;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return in_context([&] { return observe_stream("cudaStreamQuery", stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return in_context([&, call = __func__] { return count_wait(call, observe_stream(call, stream)); });
}

cudaError_t cudaDeviceSynchronize() {
    return in_context([call = __func__] {
        use_device(call);
        return count_wait(call, refuse_if_device_captures());
    });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return in_context([&] {
        if (flags & cudaEventWaitExternal && position_of(stream).capture) return submit(stream, {"event wait"});
        bool never_recorded = !*event->time && !event->position.capture;
        return never_recorded ? cudaSuccess : wait_for(stream, event->position);
    });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    return in_context([&] {
        use_device("cudaEventCreate");
        *event = new CUevent_st;
        return cudaSuccess;
    });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return in_context([&] {
        delete event;
        return cudaSuccess;
    });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return in_context([&] {
        auto stamp = [time = event->time] { *time = std::chrono::steady_clock::now(); };
        Position here = position_of(stream);
        if (flags & cudaEventRecordExternal) {  // a node of the graph, which records the event at each launch
            if (!here.capture) return cudaErrorIllegalState;
            event->position = {};
            return submit(stream, {"event record", "", stamp});
        }
        use_device("cudaEventRecord", stream_device(stream));
        if (here.capture && here.capture->invalidated) return cudaErrorStreamCaptureInvalidated;
        if (!here.capture) stamp();
        event->position = here;
        return cudaSuccess;
    });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream); }

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return in_context([&] { return observe_event(event); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return in_context([&] { return count_wait("cudaEventSynchronize", observe_event(event)); });
}

// The host's time between the two records.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return in_context([&] {
        for (cudaEvent_t event : {start, end}) {
            if (event->position.capture) return observe_event(event);
            if (!*event->time) return cudaErrorInvalidResourceHandle;
        }
        *milliseconds = std::chrono::duration<float, std::milli>(**end->time - **start->time).count();
        return cudaSuccess;
    });
}

}  // extern "C"
