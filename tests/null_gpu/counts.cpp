// Running totals of what the process has asked for.
#include <cxxabi.h>

#include <cstdlib>
#include <map>
#include <set>

#include "null_gpu.h"

namespace {

using Totals = std::map<std::pair<Tally, const char*>, long>;

// In the order of Tally, and as Counts in observing.py names them.
const char* const TALLY_NAMES[] = {
    "launches", "waits", "pageable_copies", "graph_launches", "captures", "captured", "allocated_bytes", "wrong_device",
};

}  // namespace

void null_gpu::count(Tally tally, const char* name, long amount) { lasting<Totals>()[{tally, name}] += amount; }

const char* null_gpu::intern(const std::string& name) {
    return lasting<std::set<std::string>>().insert(name).first->c_str();
}

std::string null_gpu::demangled(const char* name) {
    char* plain = name[0] == '_' ? abi::__cxa_demangle(name, nullptr, nullptr, nullptr) : nullptr;
    std::string result = plain ? plain : name;
    free(plain);
    return result;
}

// A line for each total: tally, name and amount, with tabs between.
extern "C" const char* null_gpu_totals() {
    auto held = lock();
    thread_local std::string table;
    table.clear();
    for (const auto& [key, amount] : lasting<Totals>()) {
        table += TALLY_NAMES[int(key.first)] + ("\t" + demangled(key.second)) + "\t" + std::to_string(amount) + "\n";
    }
    return table.c_str();
}
