#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cli/recovery/policy.h"
#include "gradbus.hpp"

namespace gradbus::cli {

// Shares the ranks' reports among the launchers of a job's nodes, through a group of their own.
class LauncherGroup {
 public:
  // `group` is empty for a job on one node.
  explicit LauncherGroup(std::optional<Group> group);

  // Takes the reports of all ranks, with only this node's filled in, and fills in the others. Those
  // of a launcher that cannot be reached stay absent. After a failure, which may have let some
  // launchers get one update ahead, it replaces `policy` with the latest.
  void Exchange(std::vector<RankReport>& reports, RecoveryPolicy& policy);

 private:
  void AdoptLatest(RecoveryPolicy& policy);

  std::optional<Group> group_;
};

}  // namespace gradbus::cli
