#include "daemon/node.h"

#include <malloc.h>
#include <sched.h>
#include <spdlog/spdlog.h>
#include <sys/signalfd.h>

#include <algorithm>
#include <functional>
#include <future>
#include <thread>
#include <utility>

#include "base/spin.h"
#include "daemon/diagnosis.h"
#include "daemon/engine/host/kernel.h"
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

Node::Node(const NodeOptions& options, session::Listener& sessions, session::Listener& control,
           int signals)
    : options_(options),
      ledger_(options.quotas),
      host_(options.threads, [this] { mailbox_.Wake(); }),
      cuda_(engine::CudaEngine::Create(options.cuda, [this] { mailbox_.Wake(); })),
      network_(poller_, host_, *cuda_, options.greeting.staging),
      queue_(
          {host_, *cuda_}, options.greeting.staging,
          [this](const plan::Tenant& tenant, std::string_view job_name, const Error& error) {
            log_.Warn(tenant.user,
                      fmt::format("job {} {:?}: {}", tenant.job, job_name, error.what()));
          },
          [this](const std::string& secret, const queue::Roll& roll) {
            return cluster_->Convene(secret, roll);
          }),
      witness_(queue_, mailbox_),
      cluster_(cluster::Cluster::Create(
          options.cluster, queue_, network_, poller_, mailbox_,
          {std::bind_front(&Witness::Testify, &witness_), std::bind_front(&UserLog::Warn, &log_)})),
      control_({.status =
                    [this](v1::GetStatusResponse& report) {
                      const auto status = Snapshot(queue::Detail::kSummary);
                      if (status) FillStatusReport(*status, report);
                      return status.has_value();
                    },
                .diagnosis = std::bind_front(&Node::Diagnose, this)}) {
  watches_.emplace_back(poller_, sockets_.fd(), false, [this] { sockets_.Poll(Time()); });
  watches_.emplace_back(poller_, mailbox_.fd(), true, [this] { mailbox_.RunTasks(); });
  watches_.emplace_back(poller_, signals, false, [this, signals] { OnSignal(signals); });
  watches_.emplace_back(sockets_, sessions.fd(), false, [this, &sessions] {
    if (UniqueFd socket = sessions.Accept()) Admit(std::move(socket));
  });
  watches_.emplace_back(sockets_, control.fd(), false, [this, &control] {
    if (UniqueFd socket = control.Accept()) control_.Serve(std::move(socket));
  });
}

Node::~Node() {
  mailbox_.Close();
  cluster_->Disconnect();
  queue_.Stop("gradbusd was told to stop; start it again and rejoin", Clock::now());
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
  if (queue_.Doze(Clock::now()) || network_.Doze(Clock::now())) return;
  // Otherwise the heap would stay as large as the busiest moment made it.
  if (clients_.empty()) malloc_trim(0);
  const Time deadline = std::min(
      {queue_.NextDeadline(), network_.NextDeadline(), cluster_->next_tick(), IdleDeadline()});
  for (Time next = next_roll_call_; next < deadline;) {
    if (poller_.Poll(next)) return;
    const RollCall found = CallRoll(Clock::now());
    if (found == RollCall::kDeath) return;
    next = found == RollCall::kSomeoneWaits ? next_roll_call_ : kNever;
  }
  if (!poller_.Poll(deadline) && Clock::now() >= IdleDeadline()) {
    spdlog::info("no client is left; exiting");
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
    const auto client = admitted.emplace(
        admitted.end(), socket, ++admitted_,
        session::Services{options_.greeting, *cluster_, *cluster_, *cuda_, ledger_, unmapper_});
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

void Node::OnSignal(int signals) {
  signalfd_siginfo info{};
  if (read(signals, &info, sizeof(info)) < 0) return;
  spdlog::info("got signal {}; exiting", info.ssi_signo);
  stopping_ = true;
}

std::optional<NodeStatus> Node::Snapshot(queue::Detail detail) {
  std::optional<NodeStatus> status;
  mailbox_.Call([&] {
    const Time now = Clock::now();
    status = {now,
              now - started_,
              options_.threads,
              engine::KernelTarget(),
              clients_.size(),
              queue_.Status(detail),
              cuda_->Status(),
              cluster_->address()};
  });
  return status;
}

bool Node::Diagnose(const v1::DiagnoseRequest& request, v1::DiagnoseResponse& report) {
  const std::vector<Testimonies> jobs = AskOtherNodes();
  const auto status = Snapshot(queue::Detail::kHistory);
  if (!status) return false;
  FillDiagnosis(status->queue, status->now, request, report);
  for (const Testimonies& job : jobs) MergeTestimonies(job, request, report);
  return true;
}

std::vector<Testimonies> Node::AskOtherNodes() {
  std::vector<std::future<Testimonies>> answers;
  mailbox_.Call([&] {
    cluster_->Ask([&](const std::string& secret) {
      const auto promise = std::make_shared<std::promise<Testimonies>>();
      answers.push_back(promise->get_future());
      auto survey = std::make_shared<cluster::Survey>(
          [promise, job = queue_.JobId(secret)](cluster::Survey::Reports reports) {
            promise->set_value({job, std::move(reports)});
          });
      witness_.Testify(secret, survey);
      return survey;
    });
  });
  std::vector<Testimonies> jobs;
  // Surveys end sooner, unless the daemon is stopping.
  const Time deadline = Clock::now() + std::chrono::seconds(3);
  for (auto& answer : answers) {
    if (answer.wait_until(deadline) == std::future_status::ready) jobs.push_back(answer.get());
  }
  return jobs;
}

}  // namespace gradbus
