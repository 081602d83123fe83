#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tests/scale/virtual_rank.h"
#include "tests/scale/virtual_sockets.h"

namespace gradbus::scale {

// One job on many nodes. Each runs the daemon's own cluster, queue and inter-node engine. Only the
// sockets, the clock and the ranks are simulated. Node 0 makes the ticket.
class SimulatedJob {
 public:
  struct Options {
    int nodes = 2;
    int ranks_per_node = 1;
    uint32_t chunk_bytes = 256 << 10;
    Milliseconds peer_timeout = std::chrono::seconds(10);
    CostModel costs{};
  };
  struct Process {
    int id = 0;  // Its first rank.
    int node = 0;
    std::unique_ptr<VirtualRank> rank;
    std::unique_ptr<VirtualRank> next;  // While it rejoins.
    bool gone = false;
  };
  struct Generation {
    std::set<int> processes;  // Those that have heard of it.
    int64_t total_weight = 0;
    bool has_run = false;
  };

  explicit SimulatedJob(const Options& options);
  ~SimulatedJob();

  VirtualNetwork& network() { return fabric_.network; }
  const Sockets& sockets(int node) const { return fabric_.sockets[node]; }
  std::vector<Process>& processes() { return processes_; }
  const std::map<uint64_t, Generation>& generations() const { return generations_; }  // By epoch.
  // Is called on a process's node whenever that has had something to do.
  std::function<void(Process&)> program;

  // These act on a process's own node. A rejoin shrinks the group.
  void Join(Process& process);
  void Rejoin(Process& process, Milliseconds timeout);
  void Submit(Process& process, const Workload& workload);
  // Ends a rejoin that has succeeded or failed.
  void FinishRejoin(Process& process);
  void Exit(Process& process, const Departure& departure);
  // Kills a node's daemon and its processes.
  void Crash(int node);
  bool Crashed(int node) const { return daemons_[node] == nullptr; }
  // Whether no daemon is in touch with another, or has a job.
  bool Idle() const;
  // Returns how many nodes answer a diagnosis that is asked for on one.
  size_t CountDiagnoses(int node);

  // These have every process that is left act at once, and return the time until the last is done.
  // They throw std::logic_error if one fails, or they take a minute.
  Clock::duration JoinAll();
  Clock::duration ShrinkAll();
  Clock::duration RunAll(const Workload& workload, int count = 1, int in_flight = 1);
  // Waits until every process has failed, and returns the time of the last failure.
  Time AwaitFailures();

 private:
  struct Daemon;

  JoinRequest RequestOf(const Process& process, int rank, int world_size) const;
  std::unique_ptr<VirtualRank> CreateRank(const Process& process);
  void NoteGeneration(const Process& process, const VirtualRank& rank);
  void Settle(int node);
  // Runs `step` for each process until it returns true. Returns the time of the last event.
  Time RunPhase(const std::function<bool(Process&, bool first)>& step,
                bool failures_expected = false);

  const Options options_;
  Fabric fabric_;
  std::map<uint64_t, Generation> generations_;
  std::vector<Process> processes_;
  std::vector<std::unique_ptr<Daemon>> daemons_;
  NetAddress server_;
  bool holds_ticket_ = true;
};

}  // namespace gradbus::scale
