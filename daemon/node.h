#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "daemon/cluster/cluster.h"
#include "daemon/control/server.h"
#include "daemon/engine/cuda/cuda_engine.h"
#include "daemon/engine/host/host_engine.h"
#include "daemon/engine/net/network.h"
#include "daemon/mailbox.h"
#include "daemon/placement.h"
#include "daemon/poller.h"
#include "daemon/queue/queue.h"
#include "daemon/session/listener.h"
#include "daemon/session/session.h"
#include "daemon/status_report.h"
#include "daemon/testimonies.h"
#include "daemon/user_log.h"
#include "daemon/witness.h"

namespace gradbus {

struct NodeOptions {
  int threads = 1;
  session::Greeting greeting;
  session::Quotas quotas;
  engine::cuda::Options cuda;
  cluster::Options cluster;
  std::optional<Milliseconds> idle_exit;  // How long to outlive the last client.
};

// The daemon's event loop. One thread owns the sessions and the queue, so they take no locks.
class Node {
 public:
  // Borrows the listeners, and `signals`, a signalfd that ends Run().
  Node(const NodeOptions& options, session::Listener& sessions, session::Listener& control,
       int signals);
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
  void OnSignal(int signals);
  // Nothing if the daemon is stopping. Other threads call this.
  std::optional<NodeStatus> Snapshot(queue::Detail detail);
  // Other threads call these too.
  bool Diagnose(const v1::DiagnoseRequest& request, v1::DiagnoseResponse& report);
  std::vector<Testimonies> AskOtherNodes();
  Time IdleDeadline() const;

  const NodeOptions options_;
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
  Clients clients_;
  control::Server control_;
  std::list<Poller::Watch> watches_;
};

}  // namespace gradbus
