#include "daemon/node.h"

#include <sched.h>
#include <spdlog/spdlog.h>
#include <sys/signalfd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "base/limits.h"
#include "base/spin.h"
#include "daemon/engine/host/kernel.h"
#include "daemon/session/refusal.h"
#include "daemon/status_report.h"

namespace gradbus {
namespace {

// How often a busy loop spends a system call on its sockets.
constexpr auto kSocketInterval = std::chrono::microseconds(250);

void LogFailure(uint64_t job_id, std::string_view job_name, const Error& error) {
  spdlog::warn("job {} {:?}: {}", job_id, job_name, error.what());
}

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

Node::Node(const NodeOptions& options, session::Listener& sessions, session::Listener& control,
           int signals)
    : options_(options),
      host_(options.threads, [this] { mailbox_.Wake(); }),
      cuda_(engine::CudaEngine::Create(options.cuda, [this] { mailbox_.Wake(); })),
      queue_({host_, *cuda_}, options.greeting.staging, LogFailure),
      control_([this](v1::GetStatusResponse& report) { return ReportStatus(report); }) {
  watches_.emplace_back(poller_, mailbox_.fd(), true, [this] { mailbox_.RunTasks(); });
  watches_.emplace_back(poller_, signals, false, [this, signals] { OnSignal(signals); });
  watches_.emplace_back(poller_, sessions.fd(), false, [this, &sessions] {
    if (UniqueFd socket = sessions.Accept()) Admit(std::move(socket));
  });
  watches_.emplace_back(poller_, control.fd(), false, [this, &control] {
    if (UniqueFd socket = control.Accept()) control_.Serve(std::move(socket));
  });
}

Node::~Node() {
  mailbox_.Close();
  queue_.Stop("gradbusd was told to stop; start it again and join anew");
}

void Node::Run() {
  Time last_work = Clock::now();
  Time last_poll = last_work;
  while (!stopping_) {
    const Time now = Clock::now();
    // Sockets come first, so that a daemon that was frozen learns who gave up before it writes.
    if (now - last_poll >= kSocketInterval) {
      last_poll = now;
      if (poller_.Poll(now)) last_work = now;
    }
    bool advanced = cuda_->Advance();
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
  for (const Client& client : clients_) client.session.AddCpus(taken);
  return placement_.Avoid(taken, now);
}

void Node::Sleep() {
  if (const auto fault = cuda_->Fault(); fault && !queue_.HasLiveGroup()) throw Error(*fault);
  for (Client& client : clients_) client.session.SetAsleep(true);
  // Whatever was published before the flags went up rang no doorbell.
  if (!queue_.Advance(Clock::now())) {
    const bool woken = poller_.Poll(std::min(queue_.NextDeadline(), IdleDeadline()));
    if (!woken && Clock::now() >= IdleDeadline()) {
      spdlog::info("no client is left; exiting");
      stopping_ = true;
    }
  }
  for (Client& client : clients_) client.session.SetAsleep(false);
}

Time Node::IdleDeadline() const {
  return options_.idle_exit && clients_.empty() ? last_client_left_ + *options_.idle_exit : kNever;
}

void Node::Admit(UniqueFd socket) {
  if (clients_.size() >= kMaxSessions) {
    session::Refuse(socket.get(),
                    {ErrorCode::kResourceExhausted,
                     fmt::format("gradbusd serves at most {} clients; share one client in each "
                                 "process, or stop a job",
                                 kMaxSessions)});
    return;
  }
  try {
    // Joins the others only once nothing can fail any more.
    Clients admitted;
    const auto client =
        admitted.emplace(admitted.end(), std::move(socket), options_.greeting, queue_, *cuda_);
    client->socket_watch.emplace(poller_, client->session.socket(), false,
                                 [this, client] { Serve(client); });
    client->doorbell_watch.emplace(poller_, client->session.doorbell(), true,
                                   [client] { client->session.OnDoorbell(); });
    clients_.splice(clients_.end(), admitted);
  } catch (const Error& error) {
    spdlog::warn("turned a client away: {}", error.what());
  }
}

void Node::Serve(Clients::iterator client) {
  try {
    if (!client->session.Serve()) return Dismiss(client);
    if (client->session.process() >= 0 && !client->process_watch) {
      client->process_watch.emplace(poller_, client->session.process(), false,
                                    [this, client] { Dismiss(client); });
    }
  } catch (const Error& error) {
    spdlog::warn("dropped a client: {}", error.what());
    Dismiss(client);
  }
}

void Node::Dismiss(Clients::iterator client) {
  clients_.erase(client);
  last_client_left_ = Clock::now();
}

void Node::OnSignal(int signals) {
  signalfd_siginfo info{};
  if (read(signals, &info, sizeof(info)) < 0) return;
  spdlog::info("got signal {}; exiting", info.ssi_signo);
  stopping_ = true;
}

bool Node::ReportStatus(v1::GetStatusResponse& report) {
  NodeStatus status;
  const bool running = mailbox_.Call([&] {
    status = {Clock::now() - started_, options_.threads, engine::KernelTarget(),
              clients_.size(),         queue_.Status(),  cuda_->Status()};
  });
  if (running) FillStatusReport(status, report);
  return running;
}

}  // namespace gradbus
