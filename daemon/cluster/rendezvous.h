#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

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
    ReportCollector& reports;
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
  bool connected() const { return !Streams().empty(); }
  // Whether it may be destroyed once the job has no rank and no ticket on this node.
  virtual bool idle(Time now) const = 0;
  // Hangs up because the daemon is about to exit.
  virtual void Disconnect() = 0;

  // Asks every node of the job, this one included, and calls `done` with their merged reports.
  void Query(const peer::Query& query, ReportCollector::Callback done);
  // Sends a message about a group. It never calls back, since the queue may be the caller.
  virtual void SendToServer(const peer::PeerMessage& message) = 0;

 protected:
  // How long the server waits for the clients' reports.
  static constexpr Milliseconds kReportTimeout{1000};

  const Dependencies& deps() const { return deps_; }
  const std::string& secret() const { return secret_; }
  Time Now() const { return deps_.network.Now(); }

  // Returns the interface for data to `peer`. Data for this machine stays on loopback.
  std::optional<NetworkInterface> InterfaceFor(const NetAddress& peer) const;

  // Handles a Query or a Report. Throws for any other message.
  void OnQueryMessage(PeerStream& from, const peer::PeerMessage& message);

  const std::map<uint64_t, std::shared_ptr<GroupConnector>>& connectors() const {
    return connectors_;
  }
  std::shared_ptr<GroupConnector> OpenConnector(uint64_t group, plan::Topology topology,
                                                const std::string& interface, Milliseconds timeout);
  void CloseConnector(uint64_t group);
  void CloseConnectors();

 private:
  // Returns the streams whose other end has shown the secret or accepted it.
  virtual std::vector<PeerStream*> Streams() const = 0;
  virtual Milliseconds QueryTimeout() const = 0;

  void Collect(const peer::Query& query, const PeerStream* requester,
               ReportCollector::Callback done);

  const Dependencies deps_;
  const std::string secret_;
  std::map<uint64_t, std::shared_ptr<GroupConnector>> connectors_;  // By the server's group number.
};

}  // namespace gradbus::cluster
