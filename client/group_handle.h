#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "client/client.h"
#include "client/failure_record.h"
#include "client/group.h"

namespace gradbus::client::snapshot {
class Snapshots;
}  // namespace gradbus::client::snapshot

// Implements the C ABI's group: a rank's membership in all generations. Any thread may call it.
//
// A fence's low bits number the operation within its generation, and its high bits count the rank's
// rejoins. So no fence of one generation can be taken for one of another.
struct gradbus_group {
 public:
  gradbus_group(gradbus_client& client, const gradbus::shm::Join& join);
  ~gradbus_group();

  static gradbus_range GenerationFences(gradbus_fence fence);

  gradbus_client& client() const { return client_; }
  gradbus::RankAssignment assignment() const;
  std::shared_ptr<gradbus::client::Group> CurrentGeneration() const { return Current().group; }
  gradbus::client::snapshot::Snapshots& snapshots() { return *snapshots_; }

  gradbus_fence Submit(const gradbus_op* op);
  std::optional<gradbus::Error> Failure() { return Current().group->Failure(); }
  bool closing() const { return Current().group->closing(); }
  // Fails the generation that a rejoin is forming, or else the current one.
  void Abort(std::string_view reason, gradbus::ErrorCode code);
  bool replaces() const { return Current().group->replaces(); }
  void SetLocation(std::string_view location);
  void SetTimeout(uint64_t timeout_ms);
  bool IsMatched(gradbus_fence fence);
  bool Wait(gradbus_fence fence, gradbus::Milliseconds timeout);
  void StreamWait(gradbus_fence fence, void* stream, gradbus::client::StreamAction action);
  gradbus::UniqueFd OpenDescriptor(gradbus_fence fence);
  std::optional<gradbus::shm::Result> ResultOf(gradbus_fence fence);
  int SourceOf(gradbus_fence fence) const;

  // Waits for every operation so far, and returns false if one is unfinished after `timeout`.
  // Throws if one has failed and the program did not know.
  bool WaitForAll(gradbus::Milliseconds timeout);
  std::optional<gradbus::Error> UnreportedFailure(bool or_unfinished) const {
    return Current().group->UnreportedFailure(or_unfinished);
  }
  // Does the same without a timeout, even if the program knows of a failure.
  void WaitAtExit();

  // Begins or continues an attempt to rejoin. Returns false if it is still going on after `wait`.
  bool Rejoin(const gradbus_rejoin_options& options, gradbus::Milliseconds wait);

 private:
  struct Generation {
    std::shared_ptr<gradbus::client::Group> group;
    uint64_t rejoins = 0;
  };
  struct Attempt {
    bool shrink = false;
    gradbus::Time deadline;
    std::shared_ptr<gradbus::client::Group> next;  // Null until a daemon has accepted the join.
  };

  Generation Current() const;
  // Returns the fence's generation if that is the current one. For an earlier one it returns null
  // if the operation succeeded, and throws if it failed.
  std::shared_ptr<gradbus::client::Group> GroupOf(gradbus_fence fence) const;
  std::shared_ptr<gradbus::client::Group> OpenReplayGroup(
      const gradbus::RankAssignment& assignment);
  bool AdvanceRejoin(Attempt& attempt, gradbus::Time until);
  gradbus::shm::Join RejoinMessage(gradbus::client::Group& earlier, const Attempt& attempt) const;

  gradbus_client& client_;
  const gradbus::shm::Join join_;
  std::atomic<uint64_t> timeout_ms_;  // It replaces that of `join_`.

  mutable std::mutex mutex_;
  Generation current_;
  std::weak_ptr<gradbus::client::Group> forming_;                // The `next` of `attempt_`.
  std::deque<gradbus::client::FailureRecord> earlier_failures_;  // The most recent is last.

  std::mutex rejoin_mutex_;
  std::optional<Attempt> attempt_;

  const std::unique_ptr<gradbus::client::snapshot::Snapshots> snapshots_;
};
