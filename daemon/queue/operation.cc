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

Operation::Operation(const Dependencies& dependencies, Executors executors)
    : deps_(dependencies),
      executors_(executors),
      executor_(&executors.host),
      requests_(deps_.members.local().size()) {
  for (const MemberTable::Entry* entry : deps_.members.local()) ranks_.push_back(entry->rank);
}

bool Operation::Advance(Time now, Position position) {
  MoveTo(position, now);
  if (failure_ && position.ahead == 0) throw Error(*failure_);
  if (failure_) return false;
  try {
    const bool was_busy = BusyLocally();
    const bool advanced = Step(now);
    // The next slice starts in the same turn as the last one ends. Otherwise the engine would see
    // no work of this job for a moment, and would give its share to others.
    if (was_busy && !busy() && state_ != State::kIdle) Step(now);
    return advanced || (position.ahead == 0 && CheckDeadline(now));
  } catch (const Error& error) {
    if (position.ahead == 0) throw;
    // An earlier operation may need what the executor holds.
    executor_->Cancel();
    failure_ = error;
    return true;
  }
}

void Operation::MoveTo(Position position, Time now) {
  const Position before = std::exchange(position_, position);
  if (before.blocked && !position.blocked) {
    unblocked_ = now;
    if (state_ != State::kIdle) record().opened = now;
  }
  if (before.ahead == 0 || position.ahead != 0 || state_ == State::kIdle) return;
  deadline_ = now + timeout_;
  if (state_ == State::kMatched) AnswerOffers(now);
}

bool Operation::Step(Time now) {
  const bool collected = state_ < State::kMatched && CollectRequests(now);
  if (state_ == State::kExchanging) return WatchExchange(now) || collected;
  const bool executed = state_ >= State::kMatched && state_ != State::kDone && Execute(now);
  if (state_ != State::kDone || position_.ahead != 0) return executed || collected;
  Complete(now);
  return true;
}

bool Operation::CollectRequests(Time now) {
  const size_t before = collected_;
  for (size_t index = 0; index < ranks_.size(); ++index) {
    if (HasRequestOf(index)) continue;
    const Request* request = nullptr;
    try {
      request = Endpoint(index).Next();
    } catch (const Error& error) {
      const int rank = ranks_[index];
      throw Error(error.code(), fmt::format("{}: {}", deps_.members.Describe(rank), error.what()),
                  RankList::Of(OnlyRank(rank)));
    }
    if (request != nullptr) AddRequest(index, *request, now);
  }
  if (collected_ == before) return false;
  if (deps_.link == nullptr && position_.ahead == 0 && collected_ == ranks_.size() - 1)
    Endpoint(std::ranges::find(requests_, nullptr) - requests_.begin()).ExpectLast();
  return true;
}

void Operation::AddRequest(size_t index, const Request& request, Time now) {
  MemberTable::Entry& member = Member(index);
  if (state_ == State::kIdle) {
    state_ = State::kCollecting;
    first_ = index;
    number_ = deps_.recorder.Open(request.spec.kind, ranks_, now);
  }
  // On a GPU, a rank arrives only when its stream does.
  if (request.gpu == kHost) record().arrivals[index].time = now;
  requests_[index] = &request;
  plan::CheckMatch(ranks_[first_], *requests_[first_], ranks_[index], request);
  if (request.gpu != kHost) member.gpu = request.gpu;
  const Milliseconds timeout = request.timeout.count() != 0 ? request.timeout : member.timeout;
  if (now + timeout < deadline_) {
    deadline_ = now + timeout;
    timeout_ = timeout;
  }
  if (++collected_ < ranks_.size()) return;

  state_ = State::kMatched;
  plan_.Reset(request.spec, request.shapes, deps_.members.world_size(), deps_.staging);
  record().bytes = plan_.total_elements() * SizeOf(plan_.spec().input_type);
  on_gpu_ = request.gpu != kHost;
  executor_ = on_gpu_ ? &executors_.gpu : &executors_.host;
  finished_steps_ = 0;
  stats_ = {};
  // Across nodes, a kernel that was held would keep the other nodes waiting.
  awaited_ = !on_gpu_ || deps_.link != nullptr;
  overlaps_ = awaited_ ? 0 : std::ranges::min(requests_, {}, &Request::overlaps)->overlaps;
  if (position_.ahead == 0) AnswerOffers(now);
}

void Operation::AnswerOffers(Time now) {
  const bool exchanges =
      deps_.link == nullptr && std::ranges::all_of(requests_, &Request::offers_exchange);
  if (exchanges) {
    BeginRunning(now);
    state_ = State::kExchanging;
    wake_ranks_at_ = now + kWaiterGrace;
  }
  for (size_t index = 0; index < ranks_.size(); ++index) {
    if (!requests_[index]->offers_exchange) continue;
    Endpoint(index).DecideExchange(exchanges);
    if (!exchanges) Endpoint(index).WakeIfUnattended();
  }
}

bool Operation::WatchExchange(Time now) {
  uint64_t progress = 0;
  bool done = true;
  stats_ = {};
  for (size_t index = 0; index < ranks_.size(); ++index) {
    const RankEndpoint::ExchangeReport report = Endpoint(index).ReadExchange();
    if (now >= wake_ranks_at_ && !report.stats) Endpoint(index).WakeIfUnattended();
    progress += report.progress;
    done &= report.stats.has_value();
    if (report.stats) stats_ += *report.stats;
  }
  if (done || now >= wake_ranks_at_) wake_ranks_at_ = kNever;
  // This does not count as work, so that the event loop leaves its core to the ranks.
  if (std::exchange(exchange_progress_, progress) != progress) deadline_ = now + timeout_;
  if (!done) return false;
  record().engine = now - working_since_;
  Complete(now);
  return true;
}

uint64_t Operation::ReadySteps(size_t index) const {
  if (record().arrivals[index].time == kNever) return finished_steps_;
  if (requests_[index]->staging == nullptr) return plan_.steps().count();
  // The slots are the earliest operation's.
  if (position_.ahead != 0) return finished_steps_;
  return std::clamp(Endpoint(index).StagedSteps(), finished_steps_,
                    finished_steps_ + deps_.staging.slots);
}

bool Operation::Execute(Time now) {
  if (!on_gpu_ && deps_.link == nullptr && position_.ahead != 0) return false;
  uint64_t ready_steps = plan_.steps().count();
  bool arrived = true;
  for (size_t index = 0; index < ranks_.size(); ++index) {
    Time& arrival = record().arrivals[index].time;
    if (arrival == kNever && Endpoint(index).StreamArrived(position_.ahead)) arrival = now;
    arrived &= arrival != kNever;
    awaited_ = awaited_ || Endpoint(index).Awaits(position_.ahead);
    ready_steps = std::min(ready_steps, ReadySteps(index));
  }

  const State before = state_;
  const bool ready = !position_.blocked && (ready_steps != 0 || plan_.steps().count() == 0);
  if (state_ == State::kMatched && (ready || (arrived && position_.ahead != 0))) {
    executor_->Start({&plan_,
                      deps_.tenant,
                      ranks_,
                      requests_,
                      &record().arrivals,
                      {},
                      &record().gpu,
                      &awaited_});
    state_ = State::kAgreeing;
  }
  if (state_ == State::kAgreeing && executor_->Agree(ready) && ready) BeginRunning(now);
  const bool changed = state_ != before;
  return (state_ == State::kRunning && Run(ready_steps, now)) || changed;
}

void Operation::BeginRunning(Time now) {
  for (size_t index = 0; index < ranks_.size(); ++index) {
    if (plan_.steps().count() != 0 && !Endpoint(index).Begin(position_.ahead))
      throw deps_.members.Blame(ErrorCode::kDaemonLost, ranks_[index], kGaveUp.cause);
  }
  // Other nodes' arrivals are estimates on this node's clock, which may lie slightly ahead.
  working_since_ = now;
  for (Arrival& arrival : record().arrivals) {
    arrival.time = std::max(arrival.time, unblocked_);
    record().opened = std::min(record().opened, arrival.time);
    working_since_ = std::max(working_since_, arrival.time);
  }
  state_ = State::kRunning;
}

bool Operation::Run(uint64_t ready_steps, Time now) {
  if (working_since_ == kNever && ready_steps > finished_steps_) working_since_ = now;
  const engine::GroupExecutor::Progress progress = executor_->Run(ready_steps, stats_);
  const bool finished_more = progress.finished_steps != finished_steps_;
  if (finished_more) {
    finished_steps_ = progress.finished_steps;
    for (size_t index = 0; index < ranks_.size(); ++index) {
      if (requests_[index]->staging != nullptr) Endpoint(index).FinishSteps(finished_steps_);
    }
    deadline_ = now + timeout_;
    querying_ = false;
  }
  const bool starved = finished_steps_ == ready_steps && ready_steps != plan_.steps().count();
  if (working_since_ != kNever && (starved || progress.done)) {
    now = std::max(now, working_since_);
    record().engine += now - std::exchange(working_since_, kNever);
  }
  if (progress.done) state_ = State::kDone;
  return progress.advanced || progress.done;
}

void Operation::Complete(Time now) {
  OpRecord& done = record();
  OpResult result = {stats_.sum_of_squares, stats_.nonfinite_count, {}};
  for (size_t index = 0; stats_.nonfinite_ranks.any() && index < ranks_.size(); ++index) {
    if (!stats_.nonfinite_ranks[index]) continue;
    result.nonfinite_ranks.Append(ranks_[index]);
    done.nonfinite_ranks.push_back(ranks_[index]);
  }
  if (const std::optional<RankList> all = executor_->NonfiniteRanks(); all && all->count != 0) {
    result.nonfinite_ranks = *all;
    RankSet known = all->Listed();
    for (const int rank : done.nonfinite_ranks) known.set(rank);
    done.nonfinite_ranks = Members(known);
  }
  for (size_t index = 0; index < ranks_.size(); ++index) {
    Member(index).staged_bytes += std::exchange(requests_[index], nullptr)->staged_bytes;
    Endpoint(index).Complete(result);
  }
  state_ = State::kIdle;
  ++completions_;
  collected_ = 0;
  deadline_ = kNever;
  querying_ = false;

  // The bookkeeping follows the fences, so that no rank waits for it.
  deps_.recorder.Close(number_, plan_.spec(), std::max(now, done.last_arrival()));
  const Time first = std::ranges::min(done.arrivals, {}, &Arrival::time).time;
  for (size_t index = 0; index < ranks_.size(); ++index) {
    MemberTable::Entry& member = Member(index);
    member.lateness += done.arrivals[index].time - first;
    if (done.nonfinite_gradient && stats_.nonfinite_ranks[index]) ++member.nonfinite_gradients;
  }
  deps_.on_success(done);
}

bool Operation::CheckDeadline(Time now) {
  if (!querying_ && now < deadline()) return false;
  if (!querying_) {
    RankSet waiting;
    for (size_t index = 0; index < ranks_.size(); ++index)
      waiting[ranks_[index]] = HasRequestOf(index);
    deadline_ += deps_.members.TakeStoppedTime(waiting & ~LateRanks(), record().opened, now);
    if (now < deadline_) return false;
  }
  RankSet late = LateRanks();
  if (deps_.link != nullptr) {
    // Only each node knows which of its ranks are late.
    if (!std::exchange(querying_, true)) deps_.link->QueryLateRanks(number_);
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
                          deps_.link != nullptr ? deps_.link->topology()->Describe(late)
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
    for (size_t index = 0; index < ranks_.size(); ++index) {
      const RankEndpoint::ExchangeReport report = Endpoint(index).ReadExchange();
      if (report.stats || report.progress > least) continue;
      if (std::exchange(least, report.progress) != report.progress) late.reset();
      late.set(ranks_[index]);
    }
    return late;
  }
  for (size_t index = 0; index < ranks_.size(); ++index) {
    late[ranks_[index]] = state_ < State::kMatched ? !HasRequestOf(index)
                                                   : finished_steps_ != plan_.steps().count() &&
                                                         ReadySteps(index) == finished_steps_;
  }
  return late;
}

std::optional<Stall> Operation::CurrentStall() const {
  if (state_ == State::kIdle) return std::nullopt;
  Stall stall = {Stall::Stage::kArriving, number_, record().kind, record().opened, LateRanks()};
  if (!WaitsForArrivals())
    stall.stage = stall.awaited.any() ? Stall::Stage::kHandingOver : Stall::Stage::kRunning;
  if (state_ == State::kAgreeing) stall.awaited |= executor_->AbsentRanks();
  return stall;
}

}  // namespace gradbus::queue
