#include "daemon/session/quotas.h"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "base/headroom.h"
#include "shm/segment.h"

namespace gradbus::session {

Quotas Quotas::OfMachine() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  uint64_t mappings = 65530;
  std::ifstream("/proc/sys/vm/max_map_count") >> mappings;

  Quotas quotas;
  Amounts& each = quotas.per_user;
  Amounts& all = quotas.in_all;
  for (const ResourceName& name : kResources) each[name.resource] = all[name.resource] = UINT64_MAX;
  each[Resource::kMappedBytes] = shm::MachineMemoryBytes();
  each[Resource::kDescriptors] = std::min<uint64_t>(16384, files.rlim_cur / 2);
  all[Resource::kClients] = 4096;
  // Each of these is a mapping. A process that runs out of them cannot even allocate.
  all[Resource::kGroups] = mappings / 8;
  all[Resource::kBuffers] = mappings / 4 * 3;
  return quotas;
}

QuotaTracker::Charge::Charge(QuotaTracker& tracker, uint32_t user, Resource resource,
                             uint64_t amount)
    : tracker_(tracker), user_(user), resource_(resource) {
  Add(amount);
}

void QuotaTracker::Charge::Add(uint64_t more) {
  if (more == 0) return;
  const ResourceName& name = kResources.at(static_cast<size_t>(resource_));
  const auto found = tracker_.users_.find(user_);
  const uint64_t held = found == tracker_.users_.end() ? 0 : found->second[resource_];
  if (const uint64_t quota = tracker_.quotas_.per_user[resource_];
      more > quota - std::min(quota, held)) {
    Throw(ErrorCode::kResourceExhausted,
          "user {} may have {} {}, has {} and asks for {} more; {}, or raise gradbusd's {}", user_,
          quota, name.noun, held, more, name.advice, name.flag);
  }
  if (const uint64_t most = tracker_.quotas_.in_all[resource_];
      more > most - std::min(most, tracker_.total_[resource_])) {
    Throw(ErrorCode::kResourceExhausted, "gradbusd holds at most {} {} for all its users; {}", most,
          name.noun, name.advice);
  }
  // The more a request takes, the more it must leave, so running operations are the last to be
  // refused.
  constexpr uint64_t kMebibyte = 1 << 20;
  if (resource_ == Resource::kMappedBytes) RequireMemory(more, 12 * kMebibyte, "map shared memory");
  if (resource_ == Resource::kClients) RequireMemory(0, 10 * kMebibyte, "take a client");
  if (resource_ == Resource::kQueuedTensors) RequireMemory(0, 4 * kMebibyte, "take more tensors");
  tracker_.users_[user_][resource_] += more;
  tracker_.total_[resource_] += more;
  amount_ += more;
}

void QuotaTracker::Charge::Reset() {
  if (amount_ == 0) return;
  Amounts& held = tracker_.users_[user_];
  held[resource_] -= amount_;
  tracker_.total_[resource_] -= amount_;
  amount_ = 0;
  if (held == Amounts()) tracker_.users_.erase(user_);
}

}  // namespace gradbus::session
