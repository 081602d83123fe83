#include "client/xla/lent_group.h"

#include <map>
#include <string>
#include <utility>

#include "client/xla/interpreter.h"

namespace gradbus::ffi {
namespace {

using xla::ffi::Error;
using xla::ffi::ErrorCode;

// A wait looks this often for signals, and for a thread that wants to leave.
constexpr uint64_t kWaitSliceMs = 100;

struct Registry {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<LentGroup>> groups;
  int64_t last_id = 0;
};

Registry& TheRegistry() {
  static auto* const registry = new Registry;  // XLA's threads outlive static destructors.
  return *registry;
}

ErrorCode CodeOf(gradbus_status status) {
  switch (status) {
    case GRADBUS_INVALID_ARGUMENT:
    case GRADBUS_OUT_OF_RANGE:
    case GRADBUS_MISMATCH:
      return ErrorCode::kInvalidArgument;
    case GRADBUS_RANK_LOST:
    case GRADBUS_DAEMON_UNAVAILABLE:
    case GRADBUS_DAEMON_LOST:
      return ErrorCode::kUnavailable;
    case GRADBUS_DEADLINE_EXCEEDED:
      return ErrorCode::kDeadlineExceeded;
    case GRADBUS_ABORTED:
      return ErrorCode::kAborted;
    case GRADBUS_RESOURCE_EXHAUSTED:
      return ErrorCode::kResourceExhausted;
    case GRADBUS_UNSUPPORTED:
      return ErrorCode::kUnimplemented;
    default:
      return ErrorCode::kInternal;
  }
}

}  // namespace

int64_t LentGroup::Add(gradbus_group* group) {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  const int64_t id = ++registry.last_id;
  registry.groups.emplace(id, std::make_shared<LentGroup>(id, group));
  return id;
}

std::shared_ptr<LentGroup> LentGroup::Find(int64_t id) {
  Registry& registry = TheRegistry();
  const std::scoped_lock lock(registry.mutex);
  const auto found = registry.groups.find(id);
  return found != registry.groups.end() ? found->second : nullptr;
}

void LentGroup::Leave(int64_t id) {
  Registry& registry = TheRegistry();
  std::unique_lock registry_lock(registry.mutex);
  const auto entry = registry.groups.extract(id);
  registry_lock.unlock();
  if (entry.empty()) return;

  LentGroup& lent = *entry.mapped();
  std::unique_lock lock(lent.mutex_);
  lent.leaving_ = true;
  lent.changed_.wait(lock, [&] { return lent.users_ == 0; });
  gradbus_finish(std::exchange(lent.group_, nullptr), 0);  // Python has dealt with the outcome.
  lent.changed_.notify_all();
}

Error LentGroup::LeftError() {
  return {ErrorCode::kFailedPrecondition,
          "this rank has left the group that the function was compiled for; join again, and call "
          "jax.clear_caches()"};
}

template <class Function>
std::optional<gradbus_status> LentGroup::Use(Function function) {
  std::unique_lock lock(mutex_);
  if (leaving_) {
    // XLA frees an operation's buffers when its handler returns, so the group must be gone first.
    changed_.wait(lock, [&] { return group_ == nullptr; });
    return std::nullopt;
  }
  ++users_;
  lock.unlock();
  const gradbus_status status = function(group_);
  lock.lock();
  if (--users_ == 0 && leaving_) changed_.notify_all();
  return status;
}

Error LentGroup::Run(const gradbus_op& op, int world_size) {
  gradbus_fence fence = 0;
  int ranks = world_size;
  auto status = Use([&](gradbus_group* group) {
    if (world_size != 0) ranks = gradbus_world_size(group);
    return ranks == world_size ? gradbus_submit(group, &op, &fence) : GRADBUS_INVALID_ARGUMENT;
  });
  if (ranks != world_size) {
    const std::string message = "the function was compiled for " + std::to_string(world_size) +
                                " ranks, but its group has shrunk to " + std::to_string(ranks) +
                                "; call jax.clear_caches() after a rejoin that shrinks";
    NoteFailure(id_, GRADBUS_INVALID_ARGUMENT, message);
    return Error::InvalidArgument(message);
  }
  if (status != GRADBUS_OK) return Report(status);

  const auto wait = [&](gradbus_group* group) { return gradbus_wait(group, fence, kWaitSliceMs); };
  bool interrupted = false;
  while ((status = Use(wait)) == GRADBUS_PENDING) {
    if (!interrupted && RunSignalHandlers()) {
      interrupted = true;
      Use([](gradbus_group* group) { return gradbus_abort(group, "it was interrupted"); });
    }
  }
  return interrupted ? Error(ErrorCode::kCancelled, "a signal has interrupted a collective")
                     : Report(status);
}

Error LentGroup::Check() {
  return Report(Use([](gradbus_group* group) { return gradbus_group_check(group, nullptr); }));
}

Error LentGroup::Report(std::optional<gradbus_status> status) const {
  if (!status) return LeftError();
  if (*status == GRADBUS_OK) return Error::Success();
  Error error(CodeOf(*status), gradbus_last_error());
  NoteFailure(id_, *status);
  return error;
}

}  // namespace gradbus::ffi
