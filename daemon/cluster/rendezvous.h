#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/cluster/children.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/report_collector.h"

namespace gradbus::cluster {

class GroupConnector;

// This daemon's role in one job that may span nodes: either its rendezvous server or a client of
// that. This base class holds what both do, which is to connect groups and to answer queries. Only
// the event loop calls it.
class Rendezvous {
 public:
  // A rendezvous borrows all of these.
  struct Dependencies : Cluster::Dependencies {
    std::function<void()> request_tick;
    Standbys& standbys;
  };

  Rendezvous(Dependencies dependencies, std::string secret);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  virtual ~Rendezvous() { CloseConnectors(); }

  // Does what is due, and returns when to call it next.
  virtual Time Tick(Time now) = 0;
  // Whether it is in touch with another daemon.
  virtual bool connected() const = 0;
  // Whether it may be destroyed once the job has no rank and no ticket on this node.
  virtual bool idle(Time now) const = 0;
  // Hangs up because the daemon is about to exit.
  virtual void Disconnect() = 0;
  // Returns null unless other daemons may attach below this one.
  virtual Children* children() = 0;

  // Asks every node of the job, this one included, and calls `done` with their merged reports.
  virtual void Query(const peer::Query& query, ReportCollector::Callback done) = 0;
  // Sends a message about a group. It never calls back, since the queue may be the caller.
  virtual void SendToServer(const peer::PeerMessage& message) = 0;

 protected:
  // How long the server waits for the clients' reports.
  static constexpr Milliseconds kReportTimeout{1000};

  const Dependencies& deps() const { return deps_; }
  const std::string& secret() const { return secret_; }
  Time Now() const { return deps_.network.Now(); }

  ReportCollector& reports() { return *reports_; }
  // Starts a query that also waits for this node's report. Returns it as the others must get it.
  peer::PeerMessage StartQuery(const peer::Query& query, std::unordered_set<uint64_t> others,
                               Milliseconds timeout, ReportCollector::Callback done);
  // Calls back with this node's answer, now or later, unless the rendezvous is destroyed first.
  void Answer(const peer::Query& query, ReportCollector::Callback done);

  const std::map<uint64_t, std::shared_ptr<GroupConnector>>& connectors() const {
    return connectors_;
  }
  // `port` is where this node takes the group's data. It is not needed without ranks here.
  std::shared_ptr<GroupConnector> OpenConnector(const peer::GroupFormed& formed,
                                                plan::Topology topology,
                                                const std::shared_ptr<PeerListener>& port);
  void CloseConnector(uint64_t group);
  void CloseConnectors();

 private:
  const Dependencies deps_;
  const std::string secret_;
  const std::shared_ptr<ReportCollector> reports_ = std::make_shared<ReportCollector>();
  std::map<uint64_t, std::shared_ptr<GroupConnector>> connectors_;  // By the server's group number.
};

}  // namespace gradbus::cluster
