#include "daemon/node.h"

#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <functional>
#include <thread>
#include <utility>

#include "base/spin.h"
#include "daemon/engine/host/kernel.h"
#include "daemon/log.h"
#include "daemon/session/refusal.h"
#include "shm/endpoint.h"

namespace gradbus {
namespace {

// How often a busy loop spends a system call on its doorbells and sockets.
constexpr auto kPollInterval = std::chrono::microseconds(100);

// How often the clients are checked for deaths while any rank waits.
constexpr Milliseconds kRollCallInterval{10};

// Streams and kernels ring no doorbell. The longer they take, the less a late look matters.
void Nap(Clock::duration quiet) {
  constexpr Milliseconds kAlertTime{5};
  constexpr Milliseconds kLongestNap{1};
  if (quiet < kAlertTime) {
    sched_yield();
  } else {
    std::this_thread::sleep_for(std::min<Clock::duration>(quiet / 1000, kLongestNap));
  }
}

}  // namespace

Node::Node(NodeOptions options, const Outside& outside)
    : options_(std::move(options)),
      store_(outside.store),
      ledger_({}),
      host_(options_.threads, [this] { mailbox_.Wake(); }),
      cuda_(engine::CudaEngine::Create(options_.cuda, [this] { mailbox_.Wake(); })),
      network_(poller_, host_, *cuda_, options_.greeting.staging),
      queue_(
          {host_, *cuda_}, options_.greeting.staging,
          [this](const plan::Tenant& tenant, std::string_view job_name, const Error& error) {
            log_.Warn(tenant.user,
                      fmt::format("job {} {:?}: {}", tenant.job, job_name, error.what()));
          },
          [this](const std::string& secret, const queue::Roll& roll) {
            return cluster_->Convene(secret, roll);
          }),
      witness_(queue_, mailbox_),
      cluster_(cluster::Cluster::Create(
          options_.cluster, queue_, network_, poller_, mailbox_,
          {std::bind_front(&Witness::Testify, &witness_), std::bind_front(&UserLog::Warn, &log_)})),
      gate_(*cluster_),
      lifecycle_(poller_, gate_, outside.notifier, outside.signals,
                 {.on_serving = [this](bool serving) { control_.SetServing(serving); },
                  .reload = [this] { desk_.Reload(); }}),
      desk_({options_, outside.store, mailbox_, queue_, *cluster_, witness_, gate_, tracer_,
             lifecycle_, std::bind_front(&Node::Status, this),
             std::bind_front(&Node::Apply, this)}),
      control_(
          desk_,
          {outside.control.fd(), std::bind_front(&session::Listener::Accept, &outside.control)},
          options_.control) {
  Apply(store_.initial());
  queue_.Tap(std::bind_front(&Tracer::Note, &tracer_));
  watches_.emplace_back(poller_, sockets_.fd(), false, [this] { sockets_.Poll(Time()); });
  watches_.emplace_back(poller_, mailbox_.fd(), true, [this] { mailbox_.RunTasks(); });
  watches_.emplace_back(sockets_, outside.sessions.fd(), false,
                        [this, &listener = outside.sessions] {
                          if (UniqueFd socket = listener.Accept()) Admit(std::move(socket));
                        });
  if (!options_.metrics_address.empty()) {
    metrics_.emplace(options_.metrics_address, [this] {
      std::optional<NodeStatus> status;
      mailbox_.Call([&] { status = Status(queue::Detail::kSummary); });
      return status;
    });
  }
  control_.Start();
  cuda_->ReportHealthTo([this](bool healthy) { control_.SetHealthy(healthy); });
}

Node::~Node() {
  cuda_->ReportHealthTo(nullptr);
  mailbox_.Close();
  cluster_->Disconnect();
  queue_.Stop("gradbusd was told to stop; start it again and rejoin", Clock::now());
  lifecycle_.AwaitReload();
}

void Node::Run() {
  Time last_work = Clock::now();
  Time last_poll = last_work;
  while (!stopping_) {
    Time now = Clock::now();
    if (now - last_poll >= kPollInterval) {
      if (poller_.Poll(now)) last_work = now = Clock::now();
      last_poll = now;
      if (now >= next_roll_call_) CallRoll(now);
      if (now >= StopTime()) return;
    }
    if (now >= cluster_->next_tick()) cluster_->Tick(now);
    bool advanced = cuda_->Advance();
    advanced |= network_.Advance(now);
    advanced |= queue_.Advance(now);
    if (host_.Help() || advanced) {
      last_work = now;
    } else if (now - last_work < kSpinTime && FindOwnCore(now)) {
      CpuRelax();
    } else if (now - last_work < kYieldTime) {
      sched_yield();
    } else if (cuda_->busy() || queue_.WaitsForGpu()) {
      Nap(now - last_work);
    } else {
      Sleep();
      last_work = last_poll = Clock::now();
    }
  }
}

bool Node::FindOwnCore(Time now) {
  cpu_set_t taken{};
  queue_.ForEachCpu([&](int cpu) {
    if (cpu >= 0 && cpu < CPU_SETSIZE) CPU_SET(cpu, &taken);
  });
  return placement_.Avoid(taken, now);
}

void Node::Sleep() {
  if (const auto fault = cuda_->Fault(); fault && !queue_.HasLiveGroup()) throw Error(*fault);
  stopping_ = Clock::now() >= StopTime();
  if (stopping_ || queue_.Doze(Clock::now()) || network_.Doze(Clock::now())) return;
  // Otherwise the heap would stay as large as the busiest moment made it.
  if (clients_.empty()) malloc_trim(0);
  const Time deadline = std::min({queue_.NextDeadline(), network_.NextDeadline(),
                                  cluster_->next_tick(), StopTime(), IdleDeadline()});
  for (Time next = next_roll_call_; next < deadline;) {
    if (poller_.Poll(next)) return;
    const RollCall found = CallRoll(Clock::now());
    if (found == RollCall::kDeath) return;
    next = found == RollCall::kSomeoneWaits ? next_roll_call_ : kNever;
  }
  if (!poller_.Poll(deadline) && Clock::now() >= IdleDeadline()) {
    LogInfo("no client is left; exiting");
    stopping_ = true;
  }
}

Node::RollCall Node::CallRoll(Time now) {
  next_roll_call_ = now + kRollCallInterval;
  RollCall found = RollCall::kNobodyWaits;
  for (auto next = clients_.begin(); next != clients_.end();) {
    const auto client = next++;
    if (client->session.Dead()) {
      Dismiss(client);
      found = RollCall::kDeath;
    } else if (found == RollCall::kNobodyWaits && client->session.Waiting()) {
      found = RollCall::kSomeoneWaits;
    }
  }
  return found;
}

Time Node::StopTime() const {
  return lifecycle_.stop_time() != kNever && idle() ? Time() : lifecycle_.stop_time();
}

Time Node::IdleDeadline() const {
  return options_.idle_exit && clients_.empty() && !cluster_->connected()
             ? last_client_left_ + *options_.idle_exit
             : kNever;
}

void Node::Admit(UniqueFd socket) {
  uint32_t user = 0;
  try {
    user = shm::PeerCredentials(socket.get()).uid;
    // Joins the others only once nothing can fail any more.
    Clients admitted;
    const auto client =
        admitted.emplace(admitted.end(), socket, ++admitted_,
                         session::Services{options_.greeting, gate_, *cluster_, *cuda_, ledger_,
                                           unmapper_, std::bind_front(&UserLog::Warn, &log_)});
    client->socket_watch.emplace(sockets_, client->session.socket(), false,
                                 [this, client] { Serve(client); });
    client->doorbell_watch.emplace(poller_, client->session.doorbell(), true,
                                   [client] { client->session.OnDoorbell(); });
    clients_.splice(clients_.end(), admitted);
  } catch (const Error& error) {
    if (socket) session::Refuse(socket.get(), error);
    log_.Warn(user, fmt::format("turned a client away: {}", error.what()));
  }
}

void Node::Serve(Clients::iterator client) {
  try {
    // Unread messages are dropped, so that a session is over before its client's next one begins.
    if (sockets_.hung_up() || !client->session.Serve()) return Dismiss(client);
    if (client->session.process() >= 0 && !client->process_watch) {
      client->process_watch.emplace(sockets_, client->session.process(), false,
                                    [this, client] { Dismiss(client); });
    }
  } catch (const Error& error) {
    log_.Warn(client->session.user(), fmt::format("dropped a client: {}", error.what()));
    Dismiss(client);
  }
}

void Node::Dismiss(Clients::iterator client) {
  clients_.erase(client);
  last_client_left_ = Clock::now();
}

NodeStatus Node::Status(queue::Detail detail) const {
  const Time now = Clock::now();
  return {.now = now,
          .uptime = now - started_,
          .threads = options_.threads,
          .simd = engine::KernelTarget(),
          .sessions = clients_.size(),
          .mapped_bytes = ledger_.total()[session::Resource::kMappedBytes],
          .draining = gate_.draining(),
          .idle = idle(),
          .reload_failed = store_.reload_failed(),
          .queue = queue_.Status(detail),
          .cuda = cuda_->Status(),
          .peer_address = cluster_->address(),
          .control_address = control_.tcp_address(),
          .metrics_address = metrics_ ? metrics_->address() : NetAddress()};
}

void Node::Apply(const config::Settings& settings) {
  ledger_.set_quotas(QuotasOf(settings));
  lifecycle_.set_drain_timeout(settings.drain_timeout);
  control_.SetAdminGroup(settings.admin_group);
  SetLogLevel(settings.log_level);
}

}  // namespace gradbus
