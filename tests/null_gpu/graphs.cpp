// Graphs. A launch repeats the effects of the copies, memsets and event records in one.
#include <algorithm>
#include <cstring>

#include "capture.h"

struct CUgraph_st {
    std::shared_ptr<Nodes> nodes;
};

struct CUgraphExec_st {
    std::shared_ptr<Nodes> nodes;
};

namespace {

struct NewestGraph {
    std::shared_ptr<Nodes> nodes = std::make_shared<Nodes>();
};

bool spoil_at_next_launch = false;
int holding_collectives = 0;

bool has_collective(const Nodes& nodes) {
    return std::ranges::any_of(nodes, [](const Node& node) { return !strncmp(node.work.name, "nccl", 4); });
}

}  // namespace

cudaGraph_t null_gpu::new_graph(std::shared_ptr<Nodes> nodes) {
    lasting<NewestGraph>().nodes = nodes;
    return new CUgraph_st{nodes};
}

int null_gpu::graphs_with_collectives() { return holding_collectives; }

extern "C" {

// A line for each node: name, stream and detail, with tabs between.
const char* null_gpu_last_graph() {
    auto held = lock();
    thread_local std::string table;
    table.clear();
    for (const Node& node : *lasting<NewestGraph>().nodes) {
        table += demangled(node.work.name) + "\t" + std::to_string(node.stream) + "\t" + node.work.detail + "\n";
    }
    return table.c_str();
}

void null_gpu_spoil_context_at_next_graph_launch() {
    auto held = lock();
    spoil_at_next_launch = true;
}

// torch only asks how many there are.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* handles, size_t* nodes) {
    return in_context([&] {
        *nodes = graph->nodes->size();
        return handles ? cudaErrorNotSupported : cudaSuccess;
    });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    return in_context([&] {
        *executable = new CUgraphExec_st{graph->nodes};
        holding_collectives += has_collective(*graph->nodes);
        return cudaSuccess;
    });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    auto replay = [executable] {
        count(Tally::graph_launches, "cudaGraphLaunch");
        for (const Node& node : *executable->nodes) {
            if (node.work.effect) node.work.effect();
        }
        if (spoil_at_next_launch) spoil_context();  // as on a GPU, the launch succeeds and later calls fail
    };
    return in_context([&] {
        if (auto error = refuse_if_capturing(stream)) return error;
        return submit(stream, {"cudaGraphLaunch", "", replay});
    });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    auto held = lock();
    holding_collectives -= has_collective(*executable->nodes);
    delete executable;
    return cudaSuccess;
}

}  // extern "C"
