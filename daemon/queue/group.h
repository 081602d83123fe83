#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/queue/messages/router.h"
#include "daemon/queue/operation_window.h"

namespace gradbus::queue {

// One of this node's ranks in a group that has formed on another.
struct FormedRank {
  JoinRequest join;
  GroupMember* member = nullptr;  // Null if the rank has gone since it joined.
};

// One generation of a group of ranks. It forms once its ranks have joined, and then runs their
// collectives in order, and their messages beside those. The first failure is final:
// it ends every wait, and the next generation is another object.
//
// A group that spans nodes forms at its rendezvous server. Each node then has a Group for its own
// ranks, and a RemoteLink connects them.
class Group final : private RemoteLink::Listener {
 public:
  struct Dependencies {
    StagingGeometry staging;
    engine::Engines engines;
    plan::Tenant tenant;
    std::function<void(const Error&)> on_failure;  // Is not called for an orderly end.
    std::function<void(const OpRecord&)> on_success;
    std::function<void()> wake;
    // Is called when the group forms with remote ranks.
    std::function<std::shared_ptr<RemoteLink>(const MemberTable&)> on_formed;
    // Is called when any group has formed, here or elsewhere, before its ranks hear of that.
    std::function<void()> on_start;
  };

  // `previous_generation` is 0 for the first.
  Group(const JoinRequest& first_join, uint32_t previous_generation, Dependencies dependencies,
        Time now);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() override { Stop(); }

  // Borrows `member` until Remove(). Throws if the rank does not fit. When a group forms for the
  // first time, nobody can tell which rank is right, so that fails the group too.
  void Add(const JoinRequest& join, GroupMember& member, Time now);
  // Takes the place of Add() when the group has formed on another node.
  void Install(std::span<const FormedRank> ranks, const Lineage& lineage,
               std::shared_ptr<RemoteLink> link, Time now);
  void Remove(int rank, const Departure& departure, Time now);
  void MarkLost(const RankSet& ranks) { members_.MarkLost(ranks); }
  void Follow(const MemberTable& earlier) { members_.Follow(earlier); }
  // Undoes these ranks' joins of a forming group, and tells them nothing.
  void Eject(const RankSet& ranks);
  // `cause` continues "rank 2 (pid 7) ...".
  void Abort(int rank, ErrorCode code, std::string_view cause, Time now);
  void Fail(const Error& cause, Time now) { End(GroupState::kFailed, cause, now); }

  // Does what can be done without blocking, and returns whether there was anything.
  bool Advance(Time now);
  void SetAsleep(bool asleep) const;

  const std::string& name() const { return name_; }
  const MemberTable& members() const { return members_; }
  // Returns the counts of its collectives and its messages together.
  Counts counts() const { return Counts(counts_) += message_counts_; }
  // Returns the error that has ended it, or null.
  const Error* error() const { return outcome_ ? &outcome_->error : nullptr; }
  Time created() const { return created_; }
  Time deadline() const {
    return std::min(operations_ ? operations_->current().next_poll() : join_deadline_,
                    router_ ? router_->deadline() : kNever);
  }
  bool ended() const { return state_ == GroupState::kClosing || state_ == GroupState::kFailed; }
  // Whether it is forming or running, with all its ranks and no failure on any node.
  bool live() const {
    return !ended() && !members_.incomplete() && !(link_ && link_->remote_failure());
  }
  // Whether it has failed or seen a non-finite gradient, so that its status is worth keeping.
  bool had_fault() const { return state_ == GroupState::kFailed || recorder_.first_nonfinite(); }
  // Streams and kernels ring no doorbell, so a group that waits for them has to be polled.
  bool waits_for_gpu() const {
    return (operations_ && operations_->waits_for_gpu()) || (router_ && router_->waits_for_gpu());
  }
  bool exchanging() const {
    return operations_ && operations_->current().state() == Operation::State::kExchanging;
  }
  // Whether nothing can happen to it until a rank or a node acts, or the deadline passes.
  bool waits_for_ranks() const { return !waits_for_gpu() && !(operations_ && operations_->busy()); }
  GroupStatus Status(Detail detail) const;

 private:
  // What is kept of the failure that ended the group.
  struct Outcome {
    Error error;
    Time when;
    std::optional<Stall> stall;
  };

  void Wake() override { deps_.wake(); }
  RankSet LateRanks(uint64_t operation) const override;

  bool BetweenOperations() const {
    return operations_ && operations_->current().state() == Operation::State::kIdle;
  }
  bool AdvanceJoin(Time now);
  void LimitJoin(Time deadline, Milliseconds timeout);
  Error JoinFailure() const;
  void Form();
  void Start(std::shared_ptr<RemoteLink> link);
  Operation::Executors CreateExecutors(engine::InterNodeGroup* transport, size_t index);
  // Ends the group if it has failed on another node, and returns whether it did.
  bool ApplyRemoteFailure(Time now);
  bool AdvanceMessages(Time now);
  void End(GroupState state, const Error& cause, Time now);
  // Fails the group for a cause that concerns its messages, and no collective.
  void FailMessages(const Error& cause, Time now);
  void Conclude(GroupState state, const Error& cause, const std::string& context, Time now);
  // Ends the messages of a closing group in which there are none.
  void CloseMessages(const Error& cause);
  void Stop();
  std::optional<Stall> CurrentStall() const;
  std::string DescribeGroup() const;
  std::string DescribeProgress() const;
  void ListRanks(Detail detail, GroupStatus& status) const;

  const std::string name_;
  const Dependencies deps_;
  const Time created_;
  GroupState state_ = GroupState::kForming;
  MemberTable members_;
  Counts counts_;
  Counts message_counts_;
  uint8_t gpu_paths_ = 0;
  FlightRecorder recorder_;

  // These are set while it is forming.
  std::shared_ptr<ExchangeFile> exchange_ = std::make_shared<ExchangeFile>();
  Time join_deadline_ = kNever;
  Milliseconds join_timeout_{};                               // The one that set the deadline.
  std::map<int, std::pair<Time, Milliseconds>> join_limits_;  // Those two for each rank.

  // These are set while it is ready, and the executors stay afterwards. The link and the router
  // stay while it is closing.
  std::shared_ptr<RemoteLink> link_;
  std::vector<std::unique_ptr<engine::GroupExecutor>> executors_;
  std::optional<OperationWindow> operations_;
  std::optional<Router> router_;

  std::optional<Outcome> outcome_;  // It is set once the group has ended.
};

}  // namespace gradbus::queue
