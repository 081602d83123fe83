#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "daemon/cluster/peer_codec.h"

namespace gradbus::cluster {

// Sends queries to peers and merges their reports with this node's. A query ends when everybody has
// answered or been lost, or at its deadline. Only the event loop calls it.
class ReportCollector {
 public:
  using Callback = std::function<void(const peer::Report&)>;

  struct Request {
    peer::Query query;
    std::vector<PeerStream*> peers;
    Time deadline;
    Callback done;  // Gets whatever has come. It must not call the collector.
    // The peer on whose behalf the query runs, if any. If that one is lost, `done` is not called.
    const PeerStream* requester = nullptr;
  };

  // Starts a query. Returns the function that takes this node's report, which may be called at any
  // time while the collector lives.
  Callback Start(Request request);
  void OnReport(const PeerStream* from, const peer::Report& report);
  // Must be called before a stream is destroyed.
  void Forget(const PeerStream& stream);
  // Ends the queries that are overdue, and returns the next deadline.
  Time Tick(Time now);

 private:
  struct Pending {
    Request request;
    std::set<const PeerStream*> awaited;  // Null stands for this node.
    peer::Report report;
  };

  uint64_t last_id_ = 0;
  std::map<uint64_t, Pending> pending_;
};

}  // namespace gradbus::cluster
