// Lowers pieces whose memory lies on the GPUs of one clique into copies and kernels. It is pure
// arithmetic.
//
// Each piece has an owner, the GPU that computes it. Copies bring the sources there, a kernel
// reduces them in rank order, and copies take the result to the other destinations. Every byte thus
// crosses a link once, and the kernel touches only its own GPU's memory.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <vector>

#include "daemon/engine/cuda/kernels/launch.h"

namespace gradbus::engine::cuda {

// A range that is cut after a multiple of this many elements or bytes goes on at aligned addresses.
inline constexpr uint64_t kGranule = 256;

constexpr uint64_t RoundUpToGranule(uint64_t size) {
  return (size + kGranule - 1) / kGranule * kGranule;
}

struct Operand {
  int gpu = 0;
  uint64_t address = 0;

  bool operator==(const Operand&) const = default;
};

// A run of elements that is contiguous at each of its addresses.
struct GpuPiece {
  std::span<const Operand> sources() const { return {operands.data(), counts.sources}; }
  std::span<const Operand> destinations() const {
    return std::span(operands).last(counts.destinations);
  }
  // Removes up to that many elements from the front, and returns them.
  GpuPiece TakeFront(uint64_t elements, const Arithmetic& arithmetic);

  uint64_t count = 0;
  OperandCounts counts;
  std::vector<Operand> operands;  // Sources, accumulators, destinations.
  uint32_t first_source = 0;      // The number under which its first source is blamed.
  bool measured = false;
  int owner = 0;
};

// How pieces are run.
enum class PeerMethod : uint8_t {
  kCopy,          // They keep their bits, and need no kernel.
  kKernel,        // As described above.
  kPeerPointers,  // The kernel reaches all operands where they lie, so nothing is copied.
};

// Cuts pieces into parts, and hands those out to the least loaded of some candidates.
class LoadBalancer {
 public:
  struct Part {
    uint64_t count = 0;
    int candidate = 0;
  };

  // Only the last part of a piece has fewer than `min_elements`.
  explicit LoadBalancer(uint64_t min_elements) : min_elements_(min_elements) {}

  std::vector<Part> Divide(uint64_t count, std::span<const int> candidates);

 private:
  uint64_t min_elements_;
  std::map<int, uint64_t> loads_;
};

// Returns the pieces with their owners. A reduction is divided among the GPUs of its destinations,
// so an all-reduce is a reduce-scatter and an all-gather. A broadcast is divided likewise, so that
// its root sends everything once. Any other copy or cast is its source's.
std::vector<GpuPiece> AssignOwners(std::vector<GpuPiece> pieces, OpKind kind, PeerMethod method,
                                   const Arithmetic& arithmetic, uint64_t min_elements);

struct PeerCopy {
  Operand from;
  Operand to;
  uint64_t bytes = 0;
};

// The copies and kernels of some pieces. Each phase begins when the one before has ended.
struct PeerProgram {
  std::vector<PeerCopy> to_owners;
  std::map<int, std::vector<GpuPiece>> kernels;  // By GPU.
  std::vector<PeerCopy> from_owners;
  std::vector<PeerCopy> within_gpus;  // To further destinations on a GPU that has the result.
};

// The pieces that run together, with the memory that they need of each owner's copy buffer.
struct PeerRound {
  std::vector<GpuPiece> pieces;
  std::map<int, uint64_t> buffer_bytes;
};

// Cuts pieces into rounds.
class RoundPlanner {
 public:
  // A round takes at most `capacity` bytes of a GPU's copy buffer.
  RoundPlanner(std::vector<GpuPiece> pieces, PeerMethod method, const Arithmetic& arithmetic,
               uint64_t capacity);

  bool empty() const { return backlog_.empty(); }
  PeerRound TakeRound();
  // `buffers` has the address of the round's memory on each GPU.
  PeerProgram Lower(const PeerRound& round, std::map<int, uint64_t> buffers) const;

 private:
  // Returns the sizes of the elements of each array that a piece needs in the copy buffer.
  std::vector<size_t> BufferedArrays(const GpuPiece& piece) const;

  const PeerMethod method_;
  const Arithmetic arithmetic_;
  const uint64_t capacity_;
  std::map<int, std::deque<GpuPiece>> backlog_;  // By owner.
};

}  // namespace gradbus::engine::cuda
