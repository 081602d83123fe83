#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/engine/transport.h"

namespace gradbus::engine::net {

// Checks that all nodes of a group run the same operation. Each node sends every other a digest of
// its own and waits for theirs, which takes one trip and not a round trip. The message can carry a
// payload, which is how a small operation's data travels.
class OpHandshake {
 public:
  // Borrows `connections` and `work`.
  OpHandshake(Connections& connections, uint64_t operation, const Work& work);

  void Send(int node, std::string_view payload) const;
  // Returns whether all nodes have arrived and agree. Throws kMismatch if one disagrees.
  bool TryFinish();
  RankSet AbsentRanks() const;

  // Returns the request of one rank on this node.
  const Request& own() const { return *work_.ranks[first_rank_]; }
  // These are known once the handshake has finished.
  bool any_rank_stages() const { return staged_; }
  std::string_view PayloadOf(int node) const { return payloads_[node]; }
  int GpuOf(int rank) const { return gpus_[rank]; }

 private:
  void Read(int node, const Connections::Message& message);
  // Throws the mismatch with `node`, once its whole description of the operation has arrived.
  void ExplainMismatch(int node);

  Connections& connections_;
  const uint64_t operation_;
  const Work& work_;
  int first_rank_ = 0;
  uint64_t digest_ = 0;
  bool staged_ = false;
  std::string header_;  // What this node sends before each payload.
  std::vector<int> awaited_;
  std::vector<int> mismatched_;
  std::vector<std::string> payloads_;
  std::vector<int> gpus_;
};

}  // namespace gradbus::engine::net
