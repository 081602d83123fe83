// Finds the newest commit that is whole for all ranks of a group that has just formed.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "client/snapshot/catalog.h"
#include "client/snapshot/file.h"
#include "client/snapshot/peers.h"
#include "client/snapshot/placement.h"

namespace gradbus::client::snapshot {

// What a process knows of its job's commits. A new process knows nothing.
struct History {
  struct Role {
    uint64_t commit = 0;
    int64_t rank = 0;
  };

  // Notes that this process stands for `rank` of a commit.
  void AddRole(uint64_t commit, int rank) { roles = {roles[1], {commit, rank}}; }

  uint64_t lineage = 0;
  uint64_t last_serial = 0;
  uint64_t confirmed = 0;  // The serial of the newest commit that it knows to be whole.
  std::array<Role, 2> roles;
};

// Mappings of snapshot files, by the number in their ids.
using FileMap = std::map<uint64_t, std::shared_ptr<File>>;

struct Agreement {
  Nodes nodes;
  // It has no roles, and is the same on all ranks.
  History history;
  std::optional<Commit> commit;
  // The rest is set if there is a commit.
  int former_rank = 0;
  RepairPlan repair;
};

// What each rank brings to an agreement.
struct Candidate {
  uint64_t daemon = 0;
  History history;
  uint64_t has_launcher = 0;  // Whether a launcher holds the files of its node.
  uint64_t random = 0;
};

// Every rank calls this with the files of its node. Throws kMismatch if a commit that was once
// whole is not any more, since going back further would silently lose work.
Agreement Agree(Peers& peers, const Candidate& own, const FileMap& files);

}  // namespace gradbus::client::snapshot
