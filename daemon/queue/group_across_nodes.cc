// What a group does differently when its ranks are on several nodes.
#include <algorithm>
#include <utility>

#include "daemon/queue/group.h"

namespace gradbus::queue {

Group::~Group() { Untie(); }

void Group::Install(std::span<const Placement> ranks, std::shared_ptr<Tie> tie) {
  for (const Placement& rank : ranks) roll_.Place(rank.join, rank.port);
  Open(std::move(tie));
}

void Group::Bind(std::shared_ptr<Tie> tie) {
  tie_ = std::move(tie);
  tie_->wake = setting_.wake;
  for (int rank = 0; rank < roll_.world_size(); ++rank) {
    roll_[rank].node = tie_->layout.names[tie_->layout.node_of[rank]];
  }
  crossing_ = tie_->crossing.get();
  if (crossing_ == nullptr) return;
  crossing_->Serve({setting_.tenant, setting_.wake, [this](uint64_t operation) {
                      return operation <= counts_.operations ? RankSet() : AwaitedHere();
                    }});
}

void Group::Untie() {
  if (crossing_ != nullptr) std::exchange(crossing_, nullptr)->Cancel();
  if (tie_) std::exchange(tie_, nullptr)->wake = nullptr;
}

bool Group::ObeyVerdict(Time now) {
  if (!tie_ || !tie_->verdict) return false;
  const Ending verdict = *tie_->verdict;
  if (counts_.operations < verdict.completed && !local_.empty()) return false;
  Fail(verdict.cause, now, verdict.quiet && arrived_ == 0);
  return true;
}

bool Group::AdvanceAcrossNodes(Time now) {
  bool progressed = !matched() && CollectRequests(now);
  if (!matched()) return progressed;
  if (waits_for_gpu()) NoteStreams(now);
  uint64_t ready = plan_.steps().count();
  for (const int rank : local_) ready = std::min(ready, ReadySteps(rank));

  if (reach_ == Reach::kHere) {
    if (ready == 0 && plan_.steps().count() != 0) return progressed;
    crossing_->Start(plan_, requests_, recorder_.current().arrivals);
    reach_ = Reach::kAgreeing;
    progressed = true;
  }
  if (reach_ == Reach::kAgreeing) {
    if (!crossing_->Agree()) return progressed;
    if (ready != 0) Begin();
    OpRecord& record = recorder_.current();
    record.opened = std::min(record.opened, std::ranges::min(record.arrivals));
    reach_ = Reach::kRunning;
    slice_started_ = std::max(now, std::ranges::max(record.arrivals));
    progressed = true;
  }

  const plan::Crossing::Progress progress = crossing_->Run(ready, stats_);
  if (progress.finished_steps != finished_steps_) {
    FinishSteps(progress.finished_steps, now);
    inquiring_ = false;
  }
  if (!progress.done) return progressed || progress.moved;
  now = std::max(now, slice_started_);
  recorder_.current().engine = now - slice_started_;
  reach_ = Reach::kHere;
  inquiring_ = false;
  Complete(now);
  return true;
}

// Only each node knows which of its ranks are late.
bool Group::InquireAfterDeadline(Time now) {
  if (!inquiring_ && now < deadline_) return false;
  if (!std::exchange(inquiring_, true)) crossing_->Inquire();
  deadline_ = kNever;
  const std::optional<RankSet> elsewhere = crossing_->Answer();
  if (!elsewhere) return false;
  inquiring_ = false;
  if (const RankSet late = *elsewhere | AwaitedHere(); late.any()) {
    MissDeadline(late, now);
  } else {
    // Only the network is slow, and that is watched by itself.
    deadline_ = now + timeout_;
  }
  return true;
}

}  // namespace gradbus::queue
