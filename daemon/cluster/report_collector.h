#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <unordered_set>

#include "daemon/cluster/peer_codec.h"

namespace gradbus::cluster {

// Merges the reports that answer queries. A query ends when everybody has answered or been lost, or
// at its deadline. Only the event loop calls it.
class ReportCollector {
 public:
  // It gets whatever has come, and must not call the collector.
  using Callback = std::function<void(const peer::Report&)>;

  // Stands for this node among those that answer. The others have any other numbers.
  static constexpr uint64_t kSelf = 0;

  // Starts a query, and returns its id.
  uint64_t Start(std::unordered_set<uint64_t> awaited, Time deadline, Callback done);
  void OnReport(uint64_t from, const peer::Report& report);
  // Stops waiting for one node's answers, or for all.
  void Forget(uint64_t node);
  void EndAll() { Tick(kNever); }
  // Ends the queries that are overdue, and returns the next deadline.
  Time Tick(Time now);

 private:
  struct Pending {
    std::unordered_set<uint64_t> awaited;
    Time deadline;
    Callback done;
    peer::Report report;
  };

  uint64_t last_id_ = 0;
  std::map<uint64_t, Pending> pending_;
};

}  // namespace gradbus::cluster
