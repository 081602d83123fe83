#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/engine/cuda/precedence.h"
#include "daemon/engine/cuda/switchboard.h"
#include "daemon/plan/crossing.h"

namespace gradbus::engine::cuda {

// What a lane needs to use NCCL with other nodes: its turn, and the group's own communicators.
// Only the event loop calls it.
class FarSide {
 public:
  // Borrows all three.
  FarSide(plan::Post& post, Switchboard& board, Precedence& precedence)
      : post_(post), board_(board), precedence_(precedence) {}
  FarSide(const FarSide&) = delete;
  FarSide& operator=(const FarSide&) = delete;
  // Aborts the communicators, which ends a collective that a peer never joined.
  ~FarSide();

  const plan::Layout& layout() const { return post_.layout(); }

  // A slice is LineUp(), TakeTurn() until it returns true, and Leave().
  void LineUp(Devices devices);
  bool TakeTurn();
  void Leave() { place_.reset(); }

  // Null until its id has come. Call it until the communicator has connected.
  std::shared_ptr<Communicator> CommunicatorFor(const std::vector<int>& gpus,
                                                const Devices& regions);

 private:
  struct Entry {
    std::shared_ptr<Communicator> communicator;
    bool announced = false;
  };

  plan::Post& post_;
  Switchboard& board_;
  Precedence& precedence_;
  uint64_t slices_ = 0;
  std::optional<Precedence::Place> place_;
  bool settled_ = false;
  std::map<std::vector<int>, Entry> communicators_;
};

}  // namespace gradbus::engine::cuda
