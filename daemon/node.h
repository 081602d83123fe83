#pragma once

#include <list>
#include <memory>
#include <optional>

#include "base/clock.h"
#include "config/store.h"
#include "daemon/cluster/cluster.h"
#include "daemon/control/server.h"
#include "daemon/engine/cuda/cuda_engine.h"
#include "daemon/engine/host/host_engine.h"
#include "daemon/engine/net/network.h"
#include "daemon/gate.h"
#include "daemon/lifecycle.h"
#include "daemon/mailbox.h"
#include "daemon/metrics.h"
#include "daemon/node_desk.h"
#include "daemon/options.h"
#include "daemon/placement.h"
#include "daemon/poller.h"
#include "daemon/queue/queue.h"
#include "daemon/session/listener.h"
#include "daemon/session/session.h"
#include "daemon/tracer.h"
#include "daemon/user_log.h"
#include "daemon/witness.h"

namespace gradbus {

// The daemon's event loop. One thread owns the sessions and the queue, so they take no locks.
class Node {
 public:
  // The node borrows these.
  struct Outside {
    config::Store& store;
    session::Listener& sessions;
    session::Listener& control;
    const Notifier& notifier;
    int signals;  // A signalfd.
  };

  Node(NodeOptions options, const Outside& outside);
  ~Node();

  // Throws if it ends because a GPU has failed.
  void Run();

 private:
  struct Client {
    Client(UniqueFd& socket, uint64_t number, const session::Services& services)
        : session(socket, number, services) {}

    session::Session session;
    std::optional<Poller::Watch> socket_watch;
    std::optional<Poller::Watch> doorbell_watch;
    std::optional<Poller::Watch> process_watch;
  };
  using Clients = std::list<Client>;
  enum class RollCall : uint8_t { kNobodyWaits, kSomeoneWaits, kDeath };

  void Admit(UniqueFd socket);
  void Serve(Clients::iterator client);
  void Dismiss(Clients::iterator client);
  // Dismisses the clients that are dying.
  RollCall CallRoll(Time now);
  bool FindOwnCore(Time now);
  void Sleep();
  // Whether no job needs the daemon.
  bool idle() const { return gate_.empty() && !cluster_->connected(); }
  Time StopTime() const;
  Time IdleDeadline() const;
  NodeStatus Status(queue::Detail detail) const;
  void Apply(const config::Settings& settings);

  const NodeOptions options_;
  const config::Store& store_;
  const Time started_ = Clock::now();
  Time last_client_left_ = started_;
  Time next_roll_call_ = started_;
  bool stopping_ = false;
  uint64_t admitted_ = 0;
  Placement placement_;
  UserLog log_;

  // Each of these uses those above it.
  Poller poller_{64};
  // Messages take far longer than doorbells. In a poller of their own, which is one of the other's
  // descriptors, a flood of them delays no operation by more than a few.
  Poller sockets_{8};
  session::Ledger ledger_;
  session::Unmapper unmapper_;
  Mailbox mailbox_;
  engine::HostEngine host_;
  const std::unique_ptr<engine::CudaEngine> cuda_;
  engine::Network network_;
  queue::Queue queue_;
  Witness witness_;
  const std::unique_ptr<cluster::Cluster> cluster_;
  Gate gate_;
  Tracer tracer_;
  Clients clients_;
  Lifecycle lifecycle_;
  NodeDesk desk_;
  // The threads of these wait for the mailbox, so it closes first however the node ends.
  control::Server control_;
  std::optional<Metrics> metrics_;
  const std::unique_ptr<Mailbox, void (*)(Mailbox*)> closer_{&mailbox_,
                                                             [](Mailbox* open) { open->Close(); }};
  std::list<Poller::Watch> watches_;
};

}  // namespace gradbus
