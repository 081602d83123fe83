#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "client/client.h"
#include "client/failure_record.h"
#include "client/group.h"

// The C ABI's group: one rank's place in it, through all its generations. Any thread may call it.
//
// A fence is an operation's number in its generation, below the number of times that the rank has
// rejoined. So no fence of one generation can be taken for one of another.
struct gradbus_group {
 public:
  gradbus_group(gradbus_client& client, const gradbus::shm::Join& join);

  static gradbus_range GenerationFences(gradbus_fence fence);

  gradbus_client& client() const { return client_; }
  gradbus::RankAssignment assignment() const;

  gradbus_fence Submit(const gradbus_op* op);
  std::optional<gradbus::Error> Failure() { return Current().group->Failure(); }
  bool closing() const { return Current().group->closing(); }
  void Abort(std::string_view reason) { Current().group->Abort(reason); }
  bool Wait(gradbus_fence fence, gradbus::Milliseconds timeout);
  void StreamWait(gradbus_fence fence, void* stream);
  gradbus::UniqueFd OpenDescriptor(gradbus_fence fence);
  std::optional<gradbus::shm::Result> ResultOf(gradbus_fence fence);

  // Returns false if the attempt is still going on after `wait`.
  bool Rejoin(const gradbus_rejoin_options& options, gradbus::Milliseconds wait);

 private:
  struct Generation {
    std::shared_ptr<gradbus::client::Group> group;
    uint64_t rejoins = 0;
  };
  struct Attempt {
    bool shrink = false;
    gradbus::Time deadline;
    std::shared_ptr<gradbus::client::Group> next;  // Null until a daemon has taken it.
  };

  Generation Current() const;
  // The group to ask, or null if the fence is of an earlier generation and succeeded. Throws if it
  // is of one and failed.
  std::shared_ptr<gradbus::client::Group> GroupOf(gradbus_fence fence) const;
  bool AdvanceRejoin(Attempt& attempt, gradbus::Time until);
  gradbus::shm::Join RejoinMessage(gradbus::client::Group& earlier, const Attempt& attempt) const;

  gradbus_client& client_;
  const gradbus::shm::Join join_;

  mutable std::mutex mutex_;
  Generation current_;
  std::deque<gradbus::client::FailureRecord>
      earlier_failures_;  // Of the latest earlier generations.

  std::mutex rejoin_mutex_;
  std::optional<Attempt> attempt_;
};
