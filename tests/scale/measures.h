// Measures jobs in the simulation, for the tests and the benchmark alike.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "tests/scale/simulated_job.h"

namespace gradbus::scale {

// Runs operations, and returns what each of the first `nodes` nodes has sent for them.
inline std::vector<Traffic> TrafficOf(SimulatedJob& job, int nodes, const Workload& workload,
                                      int count = 1) {
  std::vector<Traffic> sent(nodes);
  for (int node = 0; node < nodes; ++node) sent[node] = job.sockets(node).traffic;
  job.RunAll(workload, count);
  for (int node = 0; node < nodes; ++node) {
    const Traffic& now = job.sockets(node).traffic;
    sent[node] = {now.frames - sent[node].frames, now.frame_bytes - sent[node].frame_bytes,
                  now.control_messages - sent[node].control_messages};
  }
  return sent;
}

// Kills a node's daemon, and returns how many trips after the first sign of that the last rank
// fails. Throws std::logic_error unless every error names the node.
inline double TripsToName(SimulatedJob& job, int node) {
  VirtualNetwork& network = job.network();
  const Time noticed = network.ClockOf(node) + network.costs().trip;
  job.Crash(node);
  const Time last = job.AwaitFailures();
  const std::string name = fmt::format("on node \"n{}\"", node);
  for (const SimulatedJob::Process& process : job.processes()) {
    const std::string text = process.gone ? name : process.rank->failure_text();
    if (text.find(name) == std::string::npos) throw std::logic_error(text);
  }
  return Seconds(last - noticed) / Seconds(network.costs().trip);
}

// Returns the most streams that any of the first `nodes` nodes has open.
inline int MostStreams(const SimulatedJob& job, int nodes) {
  int most = 0;
  for (int node = 0; node < nodes; ++node) most = std::max(most, job.sockets(node).streams);
  return most;
}

}  // namespace gradbus::scale
