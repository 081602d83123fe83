#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>

#include "base/clock.h"
#include "daemon/control/server.h"
#include "daemon/engine/cuda/cuda_engine.h"
#include "daemon/engine/host/host_engine.h"
#include "daemon/mailbox.h"
#include "daemon/placement.h"
#include "daemon/poller.h"
#include "daemon/queue/queue.h"
#include "daemon/session/listener.h"
#include "daemon/session/session.h"

namespace gradbus {

struct NodeOptions {
  int threads = 1;
  session::Greeting greeting;
  engine::cuda::Options cuda;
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
    Client(UniqueFd socket, const session::Greeting& greeting, Roster& roster, GpuImporter& gpus)
        : session(std::move(socket), greeting, roster, gpus) {}

    session::Session session;
    std::optional<Poller::Watch> socket_watch;
    std::optional<Poller::Watch> doorbell_watch;
    std::optional<Poller::Watch> process_watch;
  };
  using Clients = std::list<Client>;

  void Admit(UniqueFd socket);
  void Serve(Clients::iterator client);
  void Dismiss(Clients::iterator client);
  bool FindOwnCore(Time now);
  void Sleep();
  void OnSignal(int signals);
  bool ReportStatus(v1::GetStatusResponse& report);
  Time IdleDeadline() const;

  const NodeOptions options_;
  const Time started_ = Clock::now();
  Time last_client_left_ = started_;
  bool stopping_ = false;
  Placement placement_;

  // Each of these uses those above it.
  Poller poller_;
  Mailbox mailbox_;
  engine::HostEngine host_;
  const std::unique_ptr<engine::CudaEngine> cuda_;
  queue::Queue queue_;
  Clients clients_;
  control::Server control_;
  std::list<Poller::Watch> watches_;
};

}  // namespace gradbus
