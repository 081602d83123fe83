#include "daemon/loop/numa_topology.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <string>

namespace gradbus {
namespace {

// Reads a list such as "0-3,8", and keeps those that are allowed.
cpu_set_t ReadCpuList(const std::filesystem::path& path, const cpu_set_t& allowed) {
  cpu_set_t cpus{};
  std::ifstream file(path);
  for (int first = 0; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (int cpu = std::max(first, 0); cpu <= std::min(last, CPU_SETSIZE - 1); ++cpu) {
      if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &cpus);
    }
  }
  return cpus;
}

}  // namespace

NumaTopology::NumaTopology(const std::filesystem::path& root, const cpu_set_t& allowed) {
  std::map<std::pair<size_t, std::string>, cpu_set_t> by_number;
  std::error_code absent;
  for (const auto& entry :
       std::filesystem::directory_iterator(root / "sys/devices/system/node", absent)) {
    const std::string name = entry.path().filename();
    const cpu_set_t cpus = ReadCpuList(entry.path() / "cpulist", allowed);
    if (name.starts_with("node") && CPU_COUNT(&cpus) != 0) by_number[{name.size(), name}] = cpus;
  }
  for (const auto& [number, cpus] : by_number) cpus_.push_back(cpus);
  if (cpus_.empty() || cpus_.size() > kMaxNodes) cpus_.assign(1, allowed);
}

NumaTopology NumaTopology::OfMachine() {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  return {"/", allowed};
}

cpu_set_t NumaTopology::CpusOf(const Nodes& nodes) const {
  cpu_set_t all{};
  for (size_t node = 0; node < cpus_.size(); ++node) {
    if (nodes[node]) CPU_OR(&all, &all, &cpus_[node]);
  }
  return all;
}

NumaTopology::Nodes NumaTopology::NodesWith(const cpu_set_t& cpus) const {
  Nodes found;
  for (size_t node = 0; node < cpus_.size() && cpus_.size() > 1; ++node) {
    cpu_set_t both;
    CPU_AND(&both, &cpus, &cpus_[node]);
    found[node] = CPU_COUNT(&both) != 0;
  }
  return found.any() ? found : ~found;
}

std::vector<int> NumaTopology::Spread(int threads) const {
  std::vector<int> spread;
  std::vector<int> given(cpus_.size());
  const auto load = [&](int node) { return (given[node] + 0.5) / CPU_COUNT(&cpus_[node]); };
  for (int thread = 0; thread < threads; ++thread) {
    int least = 0;
    for (int node = 1; node < nodes(); ++node) least = load(node) < load(least) ? node : least;
    ++given[spread.emplace_back(least)];
  }
  return spread;
}

NumaTopology::Nodes NumaTopology::Nearest(std::span<const int> cpus) const {
  std::array<int, kMaxNodes> shares{};
  for (const int cpu : cpus) {
    if (cpu < 0 || cpu >= CPU_SETSIZE) continue;
    for (int node = 0; node < nodes(); ++node)
      shares.at(node) += CPU_ISSET(cpu, &cpus_[node]) ? 1 : 0;
  }
  const int most = std::ranges::max(shares);
  Nodes nearest;
  for (int node = 0; node < nodes(); ++node) nearest[node] = 2 * shares.at(node) >= most;
  return nearest;
}

}  // namespace gradbus
