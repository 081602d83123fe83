#include "cli/recovery/launcher_group.h"

#include <algorithm>
#include <array>
#include <thread>
#include <type_traits>
#include <utility>

#include "base/clock.h"
#include "cli/process_exit.h"

namespace gradbus::cli {
namespace {

// How long the launchers wait for each other after one of them, or its daemon, is lost.
constexpr std::chrono::seconds kLauncherRejoinTimeout{60};

template <class T>
std::span<uint8_t> BytesOf(std::span<T> values) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<uint8_t*>(values.data()), values.size_bytes()};
}

}  // namespace

LauncherGroup::LauncherGroup(std::optional<Group> group) : group_(std::move(group)) {
  // A launcher may be suspended with its ranks for any time.
  if (group_) group_->SetTimeout(kMaxTimeout);
}

void LauncherGroup::Exchange(std::vector<RankReport>& reports, RecoveryPolicy& policy) {
  for (Time give_up = kNever; group_;) {
    try {
      if (give_up != kNever) {
        group_->Rejoin({policy.shrinks(), Milliseconds(std::max(1, PollTimeout(give_up)))});
        give_up = kNever;
        AdoptLatest(policy);
        // That was the others' last update, and they are leaving.
        if (policy.over()) return;
      }
      std::vector<RankReport> all(reports.size());
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the loop's condition has checked it.
      group_->AllReduce(BytesOf(std::span(reports)), BytesOf(std::span(all)), GRADBUS_MAX).Wait();
      reports = std::move(all);
      return;
    } catch (const Exception& error) {
      const bool dropped = give_up != kNever && error.status() == GRADBUS_RANK_LOST;
      give_up = std::min(give_up, Clock::now() + kLauncherRejoinTimeout);
      if (!dropped && Clock::now() < give_up) {
        std::this_thread::sleep_for(Milliseconds(10));
        continue;
      }
      Say(fmt::format("the other nodes' launchers cannot be reached: {}. Here a rank is a node",
                      error.what()));
      group_.reset();
    }
  }
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): the caller has checked.
void LauncherGroup::AdoptLatest(RecoveryPolicy& policy) {
  const std::array own = {policy.updates()};
  std::vector<uint64_t> updates(group_->world_size());
  group_->AllGather(own, updates).Wait();
  RecoveryPolicy latest = policy;
  const auto root = static_cast<int>(std::ranges::max_element(updates) - updates.begin());
  group_->Broadcast(BytesOf(std::span(&latest, 1)), root).Wait();
  policy = latest;
}
// NOLINTEND(bugprone-unchecked-optional-access)

}  // namespace gradbus::cli
