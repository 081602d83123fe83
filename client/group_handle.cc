#include "client/group_handle.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "client/exit_status.h"
#include "client/snapshot/snapshots.h"

// NOLINTBEGIN(google-build-using-namespace): the C ABI's handles must be defined globally.
using namespace gradbus;
using namespace gradbus::client;
// NOLINTEND(google-build-using-namespace)

namespace {

constexpr int kSequenceBits = 44;
constexpr size_t kRememberedGenerations = 64;
// No event fires when a daemon begins to listen or a stream catches up, so a rejoin polls.
constexpr Milliseconds kRetryInterval{10};
// A restarted daemon gets this long for its hello even in a short wait, and so may delay Ctrl-C.
constexpr Milliseconds kMinHelloTimeout{1000};

uint64_t SequenceOf(gradbus_fence fence) { return fence & ((uint64_t{1} << kSequenceBits) - 1); }

bool WasSubmitted(const FailureRecord& record, uint64_t sequence) {
  if (sequence <= kMessageFence) return sequence != 0 && sequence <= record.last_submitted;
  return record.messages && sequence - kMessageFence <= record.messages->last_posted;
}

Milliseconds Until(Time time) {
  return std::max(Milliseconds(0), std::chrono::ceil<Milliseconds>(time - Clock::now()));
}

}  // namespace

gradbus_group::gradbus_group(gradbus_client& client, const shm::Join& join)
    : client_(client),
      join_(join),
      timeout_ms_(join.timeout_ms),
      current_{client.OpenGroup(join, nullptr)},
      snapshots_(std::make_unique<snapshot::Snapshots>(*this, join)) {
  CheckAtExit(*this);
}

gradbus_group::~gradbus_group() { ForgetAtExit(*this); }

gradbus_range gradbus_group::GenerationFences(gradbus_fence fence) {
  if (SequenceOf(fence) >= kMessageFence) return {fence, fence + 1};
  const uint64_t first = fence - SequenceOf(fence);
  return {first, first + kMessageFence};
}

gradbus_group::Generation gradbus_group::Current() const {
  const std::scoped_lock lock(mutex_);
  return current_;
}

RankAssignment gradbus_group::assignment() const {
  // A forked child takes no lock, which may be held for good. No thread changes anything there.
  return client_.forked() ? current_.group->assignment() : Current().group->assignment();
}

gradbus_fence gradbus_group::Submit(const gradbus_op* op) {
  const Generation now = Current();
  return (now.rejoins << kSequenceBits) |
         now.group->Submit(op,
                           [this](const RankAssignment& place) { return OpenReplayGroup(place); });
}

// Each generation has a new one, since a graph holds the ranks and sizes that it was captured with.
std::shared_ptr<Group> gradbus_group::OpenReplayGroup(const RankAssignment& assignment) {
  const std::string name =
      fmt::format("{} (graphs of generation {})", join_.group_name.str(), assignment.generation);
  if (name.size() > kMaxNameBytes) {
    Throw(ErrorCode::kInvalidArgument,
          "its name leaves no room for that of its graphs' group; shorten it by {} bytes",
          name.size() - kMaxNameBytes);
  }
  shm::Join join = join_;
  join.group_name = decltype(join.group_name)::Of(name);
  join.rank = assignment.rank;
  join.world_size = assignment.world_size;
  join.timeout_ms = timeout_ms_;
  join.standbys = Current().group->channel()->header().standbys;
  return client_.OpenGroup(join, nullptr);
}

std::shared_ptr<Group> gradbus_group::GroupOf(gradbus_fence fence) const {
  const std::scoped_lock lock(mutex_);
  const uint64_t rejoins = fence >> kSequenceBits;
  const uint64_t sequence = SequenceOf(fence);
  if (rejoins == current_.rejoins) return current_.group;
  const uint64_t age = current_.rejoins - rejoins;
  if (age > earlier_failures_.size() ||
      !WasSubmitted(earlier_failures_[earlier_failures_.size() - age], sequence)) {
    Throw(ErrorCode::kInvalidArgument,
          "{} is no fence of the last {} generations of group {:?}; pass one that submitting to "
          "this group returned",
          fence, kRememberedGenerations, join_.group_name.str());
  }
  const FailureRecord& record = earlier_failures_[earlier_failures_.size() - age];
  if (sequence >= kMessageFence) {
    record.messages->Check(sequence - kMessageFence);  // NOLINT(bugprone-unchecked-optional-access)
  } else if (sequence > record.last_success) {
    throw record.ErrorOf(sequence);
  }
  return nullptr;
}

bool gradbus_group::Wait(gradbus_fence fence, Milliseconds timeout) {
  const auto group = GroupOf(fence);
  return !group || group->Wait(SequenceOf(fence), timeout);
}

bool gradbus_group::IsMatched(gradbus_fence fence) {
  const auto group = GroupOf(fence);
  return !group || group->IsMatched(SequenceOf(fence));
}

int gradbus_group::SourceOf(gradbus_fence fence) const {
  const auto group = GroupOf(fence);
  return group ? group->SourceOf(SequenceOf(fence)) : kAnySource;
}

void gradbus_group::Abort(std::string_view reason, ErrorCode code) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Group> current = current_.group;
  const std::shared_ptr<Group> forming = forming_.lock();
  lock.unlock();
  // A rejoin has ended the current generation, whose daemon may be gone.
  (forming ? forming : current)->Abort(reason, code);
}

void gradbus_group::SetLocation(std::string_view location) {
  const std::scoped_lock lock(mutex_);
  current_.group->SetLocation(location);
}

void gradbus_group::SetTimeout(uint64_t timeout_ms) {
  const std::scoped_lock lock(mutex_);
  timeout_ms_ = timeout_ms;
  current_.group->SetTimeout(timeout_ms);
}

bool gradbus_group::WaitForAll(Milliseconds timeout) {
  const std::shared_ptr<Group> group = Current().group;
  if (group->failure_reported()) return true;
  const Time deadline = Clock::now() + timeout;
  return (group->last_fence() == shm::kJoinSequence || group->Wait(group->last_fence(), timeout)) &&
         group->WaitForMessages(deadline);
}

void gradbus_group::WaitAtExit() {
  const std::shared_ptr<Group> group = Current().group;
  group->Wait(group->last_fence(), kMaxTimeout);
  group->WaitForMessages(Clock::now() + kMaxTimeout);
}

void gradbus_group::StreamWait(gradbus_fence fence, void* stream, StreamAction action) {
  if (const auto group = GroupOf(fence)) group->StreamWait(SequenceOf(fence), stream, action);
}

UniqueFd gradbus_group::OpenDescriptor(gradbus_fence fence) {
  std::shared_ptr<Group> group;
  try {
    group = GroupOf(fence);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInvalidArgument) throw;
  }
  if (group) return group->OpenDescriptor(SequenceOf(fence));
  return UniqueFd::Checked(eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd");
}

std::optional<shm::Result> gradbus_group::ResultOf(gradbus_fence fence) {
  if (const auto group = GroupOf(fence)) return group->ResultOf(SequenceOf(fence));
  Throw(ErrorCode::kInvalidArgument,
        "group {:?} keeps no results of its earlier generations; ask before rejoining",
        join_.group_name.str());
}

bool gradbus_group::Rejoin(const gradbus_rejoin_options& options, Milliseconds wait) {
  if ((options.flags & ~uint32_t{GRADBUS_SHRINK}) != 0) {
    Throw(ErrorCode::kInvalidArgument, "the flags are {}; pass GRADBUS_SHRINK or 0", options.flags);
  }
  const std::scoped_lock lock(rejoin_mutex_);
  const bool shrink = options.flags == GRADBUS_SHRINK;
  if (!attempt_ || attempt_->shrink != shrink) {
    const uint64_t timeout_ms = options.timeout_ms != 0 ? options.timeout_ms : timeout_ms_.load();
    attempt_ = {shrink,
                Clock::now() + (timeout_ms != 0 ? BoundedTimeout(timeout_ms) : kDefaultTimeout),
                nullptr};
  }
  Attempt& attempt = *attempt_;
  for (const Time until = Clock::now() + wait;;) {
    try {
      if (AdvanceRejoin(attempt, until)) break;
    } catch (const Error& error) {
      attempt.next.reset();
      const bool daemon_away =
          error.code() == ErrorCode::kDaemonLost || error.code() == ErrorCode::kDaemonUnavailable;
      if (!daemon_away || Clock::now() >= attempt.deadline) {
        attempt_.reset();
        throw;
      }
    }
    if (Clock::now() >= until) return false;
    std::this_thread::sleep_for(std::min(kRetryInterval, Until(until)));
  }
  attempt_.reset();
  return true;
}

bool gradbus_group::AdvanceRejoin(Attempt& attempt, Time until) {
  const std::shared_ptr<Group> earlier = Current().group;
  if (!attempt.next) {
    earlier->NoteFailureReported();
    earlier->CheckGpuMemoryIsSafe();
    client_.Reconnect(std::min(attempt.deadline, std::max(until, Clock::now() + kMinHelloTimeout)));
    attempt.next = client_.OpenGroup(RejoinMessage(*earlier, attempt), earlier.get());
    const std::scoped_lock lock(mutex_);
    forming_ = attempt.next;
  }
  if (!attempt.next->Wait(shm::kJoinSequence, Until(until))) return false;
  std::optional<FailureRecord> record = earlier->FinalRecord();
  if (!record) return false;
  attempt.next->ApplyAssignment();
  const std::scoped_lock lock(mutex_);
  if (earlier_failures_.size() == kRememberedGenerations) earlier_failures_.pop_front();
  earlier_failures_.push_back(std::move(*record));
  attempt.next->SetTimeout(timeout_ms_);
  forming_.reset();
  current_ = {std::move(attempt.next), current_.rejoins + 1};
  return true;
}

shm::Join gradbus_group::RejoinMessage(Group& earlier, const Attempt& attempt) const {
  const RankAssignment assignment = earlier.assignment();
  shm::Join join = join_;
  join.timeout_ms = timeout_ms_;
  join.rank = assignment.rank;
  join.world_size = assignment.world_size;
  join.generation = assignment.generation;
  join.rejoin_timeout_ms = Until(attempt.deadline).count();
  join.shrink = attempt.shrink ? 1 : 0;
  const std::optional<Error> failure = earlier.Failure();
  if (assignment.generation == 0 && !failure) {
    Throw(ErrorCode::kInvalidArgument, "group {:?} is still forming; wait for its first fence",
          join.group_name.str());
  }
  earlier.PrepareRejoin(join);
  if (failure && (failure->code() == ErrorCode::kRankLost ||
                  failure->code() == ErrorCode::kDeadlineExceeded)) {
    join.lost = failure->ranks();
    if (attempt.shrink && join.lost.Listed()[assignment.rank]) {
      throw Error(ErrorCode::kRankLost,
                  fmt::format("rejoining group {:?}: it shrinks by this rank, {}, which missed the "
                              "deadline; end this process",
                              join.group_name.str(), assignment.rank),
                  RankList::Of(OnlyRank(assignment.rank)));
    }
  }
  return join;
}
