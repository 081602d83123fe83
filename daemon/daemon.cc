#include "daemon/daemon.h"

#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <functional>
#include <thread>
#include <utility>

#include "base/spin.h"
#include "daemon/cluster/grpc_peer_network.h"
#include "daemon/os/log.h"
#include "daemon/session/refusal.h"
#include "kernel/kernel.h"
#include "shm/endpoint.h"

namespace gradbus {
namespace {

// How often a busy loop spends a system call on its doorbells and sockets.
constexpr auto kPollInterval = std::chrono::microseconds(100);

// If the loop is this much later than it meant to be, the clock stops until it runs again.
constexpr Milliseconds kMaxLoopStall{250};

constexpr std::chrono::seconds kTeardownTimeout{3};

// Ends the process after `timeout`, unless it has ended by itself.
void ExitAfter(std::chrono::seconds timeout) try {
  std::thread([timeout] {
    std::this_thread::sleep_for(timeout);
    std::_Exit(0);
  }).detach();
} catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the exit takes longer.
}

// How often the clients are checked for deaths while any rank waits.
constexpr Milliseconds kReapInterval{10};

// When no operation has advanced for this long, the loop polls less often, down to this interval.
constexpr Milliseconds kStalledTime{2000};
constexpr Milliseconds kStalledPollInterval{50};

// Pauses between polls of streams and kernels, which ring no doorbell. The longer they have taken,
// the longer the pause may be.
void PauseForGpu(Clock::duration quiet) {
  constexpr Milliseconds kYieldOnlyTime{5};
  if (quiet < kYieldOnlyTime) {
    sched_yield();
  } else {
    std::this_thread::sleep_for(quiet / 1000);
  }
}

}  // namespace

Daemon::Daemon(DaemonOptions options, const Dependencies& dependencies)
    : options_(std::move(options)),
      store_(dependencies.store),
      quotas_({}),
      host_(options_.threads, [this] { tasks_.Wake(); }),
      cuda_(engine::CudaEngine::Create(options_.cuda, tasks_)),
      transport_(poller_, host_, *cuda_, options_.network),
      queue_(
          {host_, *cuda_}, options_.hello.staging,
          [this](const queue::Queue::Event& event) {
            log_.Warn(event.tenant.user, fmt::format("job {} {:?}: {}", event.tenant.job,
                                                     event.job_name, event.failure->what()));
          },
          std::bind_front(&cluster::Cluster::OnGroupFormed, &cluster_)),
      peer_reporter_(queue_, tasks_),
      peer_network_(cluster::CreateGrpcPeerNetwork(
          options_.cluster, poller_, tasks_,
          std::bind_front(&engine::NetworkTransport::Accept, &transport_))),
      cluster_({options_.cluster, *peer_network_, queue_, transport_,
                [this] { lifecycle_.CheckTakesJobs(); },
                std::bind_front(&PeerReporter::Diagnose, &peer_reporter_),
                std::bind_front(&RateLimitedLog::Warn, &log_)}),
      lifecycle_(poller_, tasks_, dependencies.notifier, dependencies.signals,
                 {.on_serving = [this](bool serving) { control_.SetServing(serving); },
                  .reload = [this] { ReloadConfigFile(control_dependencies_); }}),
      control_dependencies_{options_,
                            dependencies.store,
                            tasks_,
                            queue_,
                            cluster_,
                            tracer_,
                            lifecycle_,
                            std::bind_front(&Daemon::Status, this),
                            std::bind_front(&Daemon::Apply, this)},
      control_(std::bind_front(CreateControlHandler, std::cref(control_dependencies_)),
               {dependencies.control.fd(),
                std::bind_front(&session::Listener::Accept, &dependencies.control)},
               options_.control) {
  Apply(store_.initial());
  queue_.Subscribe(std::bind_front(&Tracer::Record, &tracer_));
  watches_.emplace_back(poller_, sockets_.fd(), false, [this] { sockets_.Poll(Time()); });
  watches_.emplace_back(poller_, tasks_.fd(), true, [this] { tasks_.RunTasks(); });
  watches_.emplace_back(sockets_, dependencies.sessions.fd(), false,
                        [this, &listener = dependencies.sessions] {
                          if (UniqueFd socket = listener.Accept()) AcceptClient(std::move(socket));
                        });
  if (!options_.metrics_address.empty()) {
    metrics_.emplace(options_.metrics_address, [this] {
      std::optional<DaemonStatus> status;
      tasks_.Call([&] { status = Status(queue::Detail::kSummary); });
      return status;
    });
  }
  control_.Start();
  cuda_->ReportHealthTo([this](bool healthy) { control_.SetHealthy(healthy); });
}

Daemon::~Daemon() {
  Clock::RunFor(Clock::duration::max());
  cuda_->ReportHealthTo(nullptr);
  tasks_.Close();
  cluster_.Disconnect();
  queue_.Stop("gradbusd was told to stop; start it again and rejoin", Clock::now());
  // Every job has been told. What follows waits for callers and files, which may never answer.
  ExitAfter(kTeardownTimeout);
  lifecycle_.AwaitReload();
}

void Daemon::Run() {
  Time last_work = Clock::now();
  Time last_poll = last_work;
  while (!stopping_) {
    Time now = Clock::RunFor(kMaxLoopStall);
    if (now - last_poll >= kPollInterval) {
      if (poller_.Poll(now)) last_work = now = Clock::now();
      last_poll = now;
      if (now >= next_reap_) ReapDeadClients(now);
      if (now >= StopTime()) return;
    }
    if (now >= cluster_.next_tick()) cluster_.Tick(now);
    bool advanced = cuda_->Advance();
    // Messages alone are no progress, since a group that waits keeps pinging its peers.
    if (transport_.Advance(now)) last_work = now;
    advanced |= queue_.Advance(now);
    if (host_.Help() || advanced) {
      last_work = last_progress_ = now;
    } else if (now - last_work < kSpinTime && FindOwnCore(now)) {
      CpuRelax();
    } else if (KeepsYielding(last_work, now)) {
      sched_yield();
    } else if (cuda_->busy() || queue_.WaitsForGpu()) {
      WaitForGpu(now);
    } else {
      Sleep();
      last_work = last_poll = Clock::now();
    }
  }
}

bool Daemon::FindOwnCore(Time now) {
  cpu_set_t taken{};
  queue_.ForEachCpu([&](int cpu) {
    if (cpu >= 0 && cpu < CPU_SETSIZE) CPU_SET(cpu, &taken);
  });
  const NumaTopology& topology = host_.topology();
  return affinity_.Avoid(taken, topology.CpusOf(topology.NodesWith(taken)), now);
}

bool Daemon::KeepsYielding(Time last_work, Time now) {
  // Even a thread that only yields is given its share of a core, which an exchange could have used.
  return now - last_work < kYieldTime && (!queue_.WatchesExchange() || FindOwnCore(now));
}

void Daemon::Sleep() {
  if (const auto fault = cuda_->Fault(); fault && !queue_.HasLiveGroup()) throw Error(*fault);
  stopping_ = Clock::now() >= StopTime();
  if (stopping_ || queue_.PrepareToSleep(Clock::now()) || transport_.PrepareToSleep(Clock::now()))
    return;
  // Without this, the heap would stay as large as the busiest moment made it.
  if (clients_.empty()) malloc_trim(0);
  const Time deadline = std::min({queue_.NextDeadline(), transport_.NextDeadline(),
                                  cluster_.next_tick(), StopTime(), IdleDeadline()});
  for (Time next = next_reap_; next < deadline;) {
    if (WaitForEvents(next)) return;
    const ClientCheck found = ReapDeadClients(Clock::now());
    if (found == ClientCheck::kDeath) return;
    next = found == ClientCheck::kSomeoneWaits ? next_reap_ : kNever;
  }
  if (!WaitForEvents(deadline) && Clock::now() >= IdleDeadline()) {
    LogInfo("no client is left; exiting");
    stopping_ = true;
  }
}

bool Daemon::Stalled(Time now) const { return now - last_progress_ > kStalledTime; }

void Daemon::WaitForGpu(Time now) {
  if (!Stalled(now)) return PauseForGpu(now - last_progress_);
  const auto pause = std::min<Clock::duration>((now - last_progress_) / 100, kStalledPollInterval);
  WaitForEvents(std::min(now + pause, cluster_.next_tick()));
}

bool Daemon::WaitForEvents(Time deadline) {
  const Time now = Clock::now();
  Clock::RunFor(deadline == kNever ? Clock::duration::max()
                                   : std::max(deadline, now) - now + kMaxLoopStall);
  const bool woken = poller_.Poll(deadline);
  Clock::RunFor(kMaxLoopStall);
  return woken;
}

Daemon::ClientCheck Daemon::ReapDeadClients(Time now) {
  next_reap_ = now + (Stalled(now) ? kStalledPollInterval : kReapInterval);
  ClientCheck found = ClientCheck::kNobodyWaits;
  for (auto next = clients_.begin(); next != clients_.end();) {
    const auto client = next++;
    if (client->session.Dead()) {
      DropClient(client);
      found = ClientCheck::kDeath;
    } else if (found == ClientCheck::kNobodyWaits && client->session.Waiting()) {
      found = ClientCheck::kSomeoneWaits;
    }
  }
  return found;
}

Time Daemon::StopTime() const {
  return lifecycle_.stop_time() != kNever && idle() ? Time() : lifecycle_.stop_time();
}

Time Daemon::IdleDeadline() const {
  return options_.idle_exit && clients_.empty() && !cluster_.connected()
             ? last_client_left_ + *options_.idle_exit
             : kNever;
}

void Daemon::AcceptClient(UniqueFd socket) {
  uint32_t user = 0;
  try {
    user = shm::PeerCredentials(socket.get()).uid;
    // The client is added to the others only once nothing can fail any more.
    Clients accepted;
    const auto client = accepted.emplace(
        accepted.end(), socket, ++accepted_,
        session::Services{options_.hello, cluster_, cluster_, *cuda_, quotas_, unmapper_,
                          snapshots_, std::bind_front(&RateLimitedLog::Warn, &log_),
                          std::bind_front(&Daemon::ReportJob, this)});
    client->socket_watch.emplace(sockets_, client->session.socket(), false,
                                 [this, client] { Serve(client); });
    client->doorbell_watch.emplace(poller_, client->session.doorbell(), true,
                                   [client] { client->session.OnDoorbell(); });
    clients_.splice(clients_.end(), accepted);
  } catch (const Error& error) {
    if (socket) session::Refuse(socket.get(), error);
    log_.Warn(user, fmt::format("turned a client away: {}", error.what()));
  }
}

void Daemon::Serve(Clients::iterator client) {
  try {
    // Unread messages are dropped, so that a session is over before its client's next one begins.
    if (sockets_.hung_up() || !client->session.Serve()) return DropClient(client);
    if (client->session.process() >= 0 && !client->process_watch) {
      client->process_watch.emplace(sockets_, client->session.process(), false,
                                    [this, client] { DropClient(client); });
    }
  } catch (const Error& error) {
    log_.Warn(client->session.user(), fmt::format("dropped a client: {}", error.what()));
    DropClient(client);
  } catch (const std::bad_alloc&) {
    DropClient(client);
  }
}

void Daemon::DropClient(Clients::iterator client) {
  clients_.erase(client);
  last_client_left_ = Clock::now();
}

void Daemon::ReportJob(uint32_t user, uint64_t launcher, shm::JobReport& report) const {
  for (const auto& client : clients_) {
    if (client.session.user() == user) client.session.AddTo(launcher, report);
  }
}

DaemonStatus Daemon::Status(queue::Detail detail) const {
  const Time now = Clock::now();
  return {.now = now,
          .uptime = now - started_,
          .threads = options_.threads,
          .simd = KernelTarget(),
          .sessions = clients_.size(),
          .mapped_bytes = quotas_.total()[session::Resource::kMappedBytes],
          .draining = lifecycle_.draining(),
          .idle = idle(),
          .reload_failed = store_.reload_failed(),
          .queue = queue_.Status(detail),
          .cuda = cuda_->Status(),
          .peer_address = cluster_.address(),
          .control_address = control_.tcp_address(),
          .metrics_address = metrics_ ? metrics_->address() : NetAddress()};
}

void Daemon::Apply(const config::Settings& settings) {
  quotas_.set_quotas(QuotasOf(settings));
  lifecycle_.set_drain_timeout(settings.drain_timeout);
  control_.SetAdminGroup(settings.admin_group);
  SetLogLevel(settings.log_level);
}

}  // namespace gradbus
