#pragma once

#include <list>
#include <memory>
#include <optional>

#include "base/clock.h"
#include "config/store.h"
#include "daemon/cluster/cluster.h"
#include "daemon/control/server.h"
#include "daemon/control_handler.h"
#include "daemon/diagnostics/metrics.h"
#include "daemon/diagnostics/peer_reporter.h"
#include "daemon/diagnostics/tracer.h"
#include "daemon/engine/cuda/cuda_engine.h"
#include "daemon/engine/host/host_engine.h"
#include "daemon/engine/net/network_transport.h"
#include "daemon/lifecycle.h"
#include "daemon/loop/cpu_affinity.h"
#include "daemon/loop/poller.h"
#include "daemon/loop/task_queue.h"
#include "daemon/options.h"
#include "daemon/os/rate_limited_log.h"
#include "daemon/queue/queue.h"
#include "daemon/session/listener.h"
#include "daemon/session/session.h"

namespace gradbus {

// The daemon's event loop. One thread owns the sessions and the queue, so they take no locks.
class Daemon {
 public:
  // The daemon borrows these.
  struct Dependencies {
    config::Store& store;
    session::Listener& sessions;
    session::Listener& control;
    const Notifier& notifier;
    int signals;  // A signalfd.
  };

  Daemon(DaemonOptions options, const Dependencies& dependencies);
  ~Daemon();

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
  enum class ClientCheck : uint8_t { kNobodyWaits, kSomeoneWaits, kDeath };

  void AcceptClient(UniqueFd socket);
  void Serve(Clients::iterator client);
  void DropClient(Clients::iterator client);
  void ReportJob(uint32_t user, uint64_t launcher, shm::JobReport& report) const;
  // Drops the clients whose processes are dying, long before their sockets would close.
  ClientCheck ReapDeadClients(Time now);
  bool FindOwnCore(Time now);
  bool KeepsYielding(Time last_work, Time now);
  bool Stalled(Time now) const;
  void WaitForGpu(Time now);
  void Sleep();
  // Returns whether an event came before the deadline.
  bool WaitForEvents(Time deadline);
  // Whether no job needs the daemon.
  bool idle() const { return !cluster_.has_jobs() && !cluster_.connected(); }
  Time StopTime() const;
  Time IdleDeadline() const;
  DaemonStatus Status(queue::Detail detail) const;
  void Apply(const config::Settings& settings);

  const DaemonOptions options_;
  const config::Store& store_;
  const Time started_ = Clock::now();
  Time last_client_left_ = started_;
  Time last_progress_ = started_;
  Time next_reap_ = started_;
  bool stopping_ = false;
  uint64_t accepted_ = 0;
  CpuAffinity affinity_;
  RateLimitedLog log_;

  // Each of these uses those above it.
  Poller poller_{64};
  // Sockets have a poller of their own, which the main one watches. A message takes far longer to
  // handle than a doorbell, and this way a flood of messages delays an operation by only a few.
  Poller sockets_{8};
  session::QuotaTracker quotas_;
  TaskQueue tasks_;
  session::Unmapper unmapper_{tasks_};
  session::SnapshotStore snapshots_{quotas_, unmapper_};
  engine::HostEngine host_;
  const std::unique_ptr<engine::CudaEngine> cuda_;
  engine::NetworkTransport transport_;
  queue::Queue queue_;
  PeerReporter peer_reporter_;
  const std::unique_ptr<cluster::PeerNetwork> peer_network_;
  cluster::Cluster cluster_;
  Tracer tracer_;
  Clients clients_;
  Lifecycle lifecycle_;
  const ControlDependencies control_dependencies_;
  // The threads of these wait for the task queue, so `closer_` closes that first, even if the
  // constructor throws.
  control::Server control_;
  std::optional<Metrics> metrics_;
  const std::unique_ptr<TaskQueue, void (*)(TaskQueue*)> closer_{
      &tasks_, [](TaskQueue* open) { open->Close(); }};
  std::list<Poller::Watch> watches_;
};

}  // namespace gradbus
