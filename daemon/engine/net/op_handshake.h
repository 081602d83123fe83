#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "daemon/engine/net/group_connections.h"
#include "daemon/engine/net/step_program.h"

namespace gradbus::engine::net {

// Checks that all nodes of a group run the same operation. At each level of the group's NodeTree, a
// node sends a digest of its own to its dependents and waits for its partners'. It climbs only once
// they are equal, so the top is reached only if all nodes have come and agree. The messages also
// gather a summary of the nodes, and can carry a small operation's data.
class OpHandshake {
 public:
  // What holds on any node.
  struct Flags {
    uint8_t stages = 0;
    uint8_t moved_gpus = 0;  // A rank uses another GPU than in the last operation on GPUs.
    uint8_t lacks_ucx = 0;
  };

  // Sends the first messages. Borrows the references, and `program` unless that is null. It is one
  // in which every node combines, and all its rounds but the last are run here.
  OpHandshake(GroupConnections& connections, uint64_t operation, const Work& work, Flags flags,
              StepProgram* program, OpStats& stats);

  // Returns whether all nodes have arrived and agree. Throws kMismatch if a partner disagrees.
  bool TryFinish();
  RankSet AbsentRanks() const;

  // These cover all nodes once the handshake has finished. The second needs a program.
  const Flags& flags() const { return flags_; }
  const RankList& nonfinite_ranks() const { return nonfinite_ranks_; }

 private:
  void SendLevel();
  void ThinArrivals();
  void Read(int node, const Connections::Message& message);
  // Throws the mismatch with `node`, once its whole description of the operation has arrived.
  void ExplainMismatch(int node);

  GroupConnections& connections_;
  const uint64_t operation_;
  const Work& work_;
  StepProgram* const program_;
  OpStats& stats_;
  uint64_t digest_ = 0;
  int level_ = 0;
  std::vector<int> awaited_;
  std::vector<int> mismatched_;

  // The summary of the nodes that have been heard of.
  Flags flags_;
  RankList nonfinite_ranks_;
  std::vector<Arrival> arrivals_;
};

// Returns the ranks of `work` that `stats` blames.
RankList NonfiniteRanksOf(const Work& work, const OpStats& stats);

}  // namespace gradbus::engine::net
