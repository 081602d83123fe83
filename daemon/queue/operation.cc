#include "daemon/queue/operation.h"

#include <algorithm>
#include <utility>

#include "plan/mismatch.h"

namespace gradbus::queue {
namespace {

// How soon an overdue operation is checked again if no rank was late.
constexpr Milliseconds kRecheckInterval{1000};
// A rank that is about to wait for its exchange gets this long before its library's thread steps
// in.
constexpr std::chrono::microseconds kWaiterGrace{50};

}  // namespace

Operation::Operation(Dependencies dependencies)
    : deps_(std::move(dependencies)),
      executor_(deps_.link != nullptr ? deps_.link->executor() : &deps_.host),
      requests_(deps_.members.world_size()) {
  for (int rank = 0; rank < deps_.members.world_size(); ++rank) {
    if (!deps_.members[rank].remote) local_ranks_.push_back(rank);
  }
}

bool Operation::Advance(Time now) {
  const bool was_busy = BusyLocally();
  const bool advanced = Step(now);
  // The next slice starts in the same turn as the last one ends. Otherwise the engine would see no
  // work of this job for a moment, and would give its share to others.
  if (was_busy && !busy()) Step(now);
  return advanced || CheckDeadline(now);
}

bool Operation::Step(Time now) {
  const bool collected = state_ < State::kMatched && CollectRequests(now);
  if (state_ == State::kExchanging) return WatchExchange(now) || collected;
  return (state_ >= State::kMatched && Execute(now)) || collected;
}

bool Operation::CollectRequests(Time now) {
  const size_t before = collected_;
  for (const int rank : local_ranks_) {
    if (HasRequestOf(rank)) continue;
    const Request* request = nullptr;
    try {
      request = Endpoint(rank).Next();
    } catch (const Error& error) {
      throw Error(error.code(), fmt::format("{}: {}", deps_.members.Describe(rank), error.what()),
                  RankList::Of(OnlyRank(rank)));
    }
    if (request != nullptr) AddRequest(rank, *request, now);
  }
  if (collected_ == before) return false;
  if (deps_.link == nullptr && collected_ == local_ranks_.size() - 1)
    Endpoint(std::ranges::find(requests_, nullptr) - requests_.begin()).ExpectLast();
  return true;
}

void Operation::AddRequest(int rank, const Request& request, Time now) {
  MemberTable::Entry& member = deps_.members[rank];
  if (state_ == State::kIdle) {
    state_ = State::kCollecting;
    first_rank_ = rank;
    deps_.recorder.Open(request.spec.kind, deps_.members.world_size(), now);
  }
  // On a GPU, a rank arrives only when its stream does.
  if (request.gpu == kHost) record().arrivals[rank] = now;
  requests_[rank] = &request;
  plan::CheckMatch(first_rank_, *requests_[first_rank_], rank, request);
  if (request.gpu != kHost) member.gpu = request.gpu;
  const Milliseconds timeout = request.timeout.count() != 0 ? request.timeout : member.timeout;
  if (now + timeout < deadline_) {
    deadline_ = now + timeout;
    timeout_ = timeout;
  }
  if (++collected_ < local_ranks_.size()) return;

  state_ = State::kMatched;
  plan_.Reset(request.spec, request.shapes, deps_.members.world_size(), deps_.staging);
  record().bytes = plan_.total_elements() * SizeOf(plan_.spec().input_type);
  on_gpu_ = request.gpu != kHost;
  if (deps_.link == nullptr) executor_ = on_gpu_ ? &deps_.gpu : &deps_.host;
  finished_steps_ = 0;
  stats_ = {};
  AnswerOffers(now);
}

void Operation::AnswerOffers(Time now) {
  const auto offers = [this](int rank) { return requests_[rank]->offers_exchange; };
  const bool exchanges = deps_.link == nullptr && std::ranges::all_of(local_ranks_, offers);
  if (exchanges) {
    BeginRunning(now);
    state_ = State::kExchanging;
    wake_ranks_at_ = now + kWaiterGrace;
  }
  for (const int rank : local_ranks_) {
    if (!offers(rank)) continue;
    Endpoint(rank).DecideExchange(exchanges);
    if (!exchanges) Endpoint(rank).WakeIfUnattended();
  }
}

bool Operation::WatchExchange(Time now) {
  uint64_t progress = 0;
  bool done = true;
  stats_ = {};
  for (const int rank : local_ranks_) {
    const RankEndpoint::ExchangeReport report = Endpoint(rank).ReadExchange();
    if (now >= wake_ranks_at_ && !report.stats) Endpoint(rank).WakeIfUnattended();
    progress += report.progress;
    done &= report.stats.has_value();
    if (report.stats) stats_ += *report.stats;
  }
  if (done || now >= wake_ranks_at_) wake_ranks_at_ = kNever;
  // This does not count as work, so that the event loop leaves its core to the ranks.
  if (std::exchange(exchange_progress_, progress) != progress) deadline_ = now + timeout_;
  if (!done) return false;
  stats_.nonfinite_ranks &= AllRanks(deps_.members.world_size());
  record().engine = now - working_since_;
  Complete(now);
  return true;
}

uint64_t Operation::ReadySteps(int rank) const {
  if (record().arrivals[rank] == kNever) return finished_steps_;
  if (requests_[rank]->staging == nullptr) return plan_.steps().count();
  return std::clamp(Endpoint(rank).StagedSteps(), finished_steps_,
                    finished_steps_ + deps_.staging.slots);
}

bool Operation::Execute(Time now) {
  uint64_t ready_steps = plan_.steps().count();
  for (const int rank : local_ranks_) {
    Time& arrival = record().arrivals[rank];
    if (arrival == kNever && Endpoint(rank).StreamArrived()) arrival = now;
    ready_steps = std::min(ready_steps, ReadySteps(rank));
  }

  const State before = state_;
  if (state_ == State::kMatched && (ready_steps != 0 || plan_.steps().count() == 0)) {
    executor_->Start({&plan_, deps_.tenant, requests_, record().arrivals});
    state_ = State::kAgreeing;
  }
  if (state_ == State::kAgreeing && executor_->Agree()) BeginRunning(now);
  const bool changed = state_ != before;
  return (state_ == State::kRunning && Run(ready_steps, now)) || changed;
}

void Operation::BeginRunning(Time now) {
  for (const int rank : local_ranks_) {
    if (plan_.steps().count() != 0 && !Endpoint(rank).Begin())
      throw deps_.members.Blame(ErrorCode::kDaemonLost, rank, kGaveUp.cause);
  }
  // Other nodes' arrivals are estimates on this node's clock, which may lie slightly ahead.
  const auto [first, last] = std::ranges::minmax(record().arrivals);
  record().opened = std::min(record().opened, first);
  working_since_ = std::max(now, last);
  state_ = State::kRunning;
}

bool Operation::Run(uint64_t ready_steps, Time now) {
  if (working_since_ == kNever && ready_steps > finished_steps_) working_since_ = now;
  const engine::GroupExecutor::Progress progress = executor_->Run(ready_steps, stats_);
  const bool finished_more = progress.finished_steps != finished_steps_;
  if (finished_more) {
    finished_steps_ = progress.finished_steps;
    for (const int rank : local_ranks_) {
      if (requests_[rank]->staging != nullptr) Endpoint(rank).FinishSteps(finished_steps_);
    }
    deadline_ = now + timeout_;
    querying_ = false;
  }
  const bool starved = finished_steps_ == ready_steps && ready_steps != plan_.steps().count();
  if (working_since_ != kNever && (starved || progress.done)) {
    now = std::max(now, working_since_);
    record().engine += now - std::exchange(working_since_, kNever);
  }
  if (progress.done) Complete(now);
  return progress.advanced || progress.done;
}

void Operation::Complete(Time now) {
  deps_.recorder.Close(plan_.spec(), stats_, now);
  for (const int rank : local_ranks_) {
    deps_.members[rank].staged_bytes += std::exchange(requests_[rank], nullptr)->staged_bytes;
    Endpoint(rank).Complete(stats_);
  }
  state_ = State::kIdle;
  collected_ = 0;
  deadline_ = kNever;
  querying_ = false;

  // The bookkeeping follows the fences, so that no rank waits for it.
  const OpRecord& done = record();
  const Time first = std::ranges::min(done.arrivals);
  for (int rank = 0; rank < deps_.members.world_size(); ++rank) {
    MemberTable::Entry& member = deps_.members[rank];
    member.lateness += done.arrivals[rank] - first;
    if (done.nonfinite_gradient && done.nonfinite_ranks[rank]) ++member.nonfinite_gradients;
  }
  deps_.on_success(done);
}

bool Operation::CheckDeadline(Time now) {
  if (!querying_ && now < deadline()) return false;
  if (!querying_) {
    RankSet waiting;
    for (const int rank : local_ranks_) waiting[rank] = HasRequestOf(rank);
    deadline_ += deps_.members.TakeStoppedTime(waiting & ~LateRanks(), record().opened, now);
    if (now < deadline_) return false;
  }
  RankSet late = LateRanks();
  if (deps_.link != nullptr) {
    // Only each node knows which of its ranks are late.
    if (!std::exchange(querying_, true)) deps_.link->QueryLateRanks(record().number);
    deadline_ = kNever;
    const std::optional<RankSet>& elsewhere = deps_.link->late_ranks();
    if (!elsewhere) return false;
    querying_ = false;
    late |= *elsewhere;
  }
  if (late.none()) {
    // The network is slow or a node is silent, which have timeouts of their own.
    deadline_ = now + std::min(timeout_, kRecheckInterval);
    return true;
  }
  deps_.members.MarkTimedOut(late);
  throw Error(ErrorCode::kDeadlineExceeded,
              fmt::format("{} did not {} within {} s; look for {}, or raise the timeout",
                          deps_.link != nullptr ? deps_.link->topology().Describe(late)
                                                : DescribeRanks(late),
                          WaitsForArrivals() ? "arrive" : "hand over its data", Seconds(timeout_),
                          waits_for_gpu() ? "a stream that is stuck in earlier work"
                                          : "a stuck or stopped process"),
              RankList::Of(late));
}

RankSet Operation::LateRanks() const {
  RankSet late;
  if (BusyLocally()) return late;
  if (state_ == State::kExchanging) {
    uint64_t least = UINT64_MAX;
    for (const int rank : local_ranks_) {
      const RankEndpoint::ExchangeReport report = Endpoint(rank).ReadExchange();
      if (report.stats || report.progress > least) continue;
      if (std::exchange(least, report.progress) != report.progress) late.reset();
      late.set(rank);
    }
    return late;
  }
  for (const int rank : local_ranks_) {
    late[rank] = state_ < State::kMatched ? !HasRequestOf(rank)
                                          : finished_steps_ != plan_.steps().count() &&
                                                ReadySteps(rank) == finished_steps_;
  }
  return late;
}

std::optional<Stall> Operation::CurrentStall() const {
  if (state_ == State::kIdle) return std::nullopt;
  Stall stall = {Stall::Stage::kArriving, record().number, record().kind, record().opened,
                 LateRanks()};
  if (!WaitsForArrivals())
    stall.stage = stall.awaited.any() ? Stall::Stage::kHandingOver : Stall::Stage::kRunning;
  if (state_ == State::kAgreeing) stall.awaited |= executor_->AbsentRanks();
  return stall;
}

}  // namespace gradbus::queue
