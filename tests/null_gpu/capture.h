// What streams, captures and graphs know of each other.
#pragma once

#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "null_gpu.h"

namespace null_gpu {

struct Node {
    Work work;
    int stream;
};

using Nodes = std::vector<Node>;

// How many of each stream's nodes lie behind some point of a capture, by the stream's number.
using Progress = std::map<int, size_t>;

struct Capture {
    unsigned long long id;
    cudaStream_t origin;
    cudaStreamCaptureMode mode;
    std::thread::id thread = std::this_thread::get_id();
    std::shared_ptr<Nodes> nodes = std::make_shared<Nodes>();
    cudaGraph_t graph = nullptr;
    Progress recorded = {};
    bool invalidated = false;
    bool ended = false;
};

// Where a stream or an event stands in a capture. Outside any, `capture` is null.
struct Position {
    std::shared_ptr<Capture> capture;
    Progress behind;
};

// capture.cpp
Position position_of(cudaStream_t stream);
cudaError_t violate(Capture& capture, cudaError_t error);
cudaError_t wait_for(cudaStream_t stream, const Position& event);
cudaError_t refuse_if_device_captures();

// graphs.cpp
cudaGraph_t new_graph(std::shared_ptr<Nodes> nodes);
int graphs_with_collectives();

inline bool is_legacy(cudaStream_t stream) { return !stream || stream == cudaStreamLegacy; }

}  // namespace null_gpu
