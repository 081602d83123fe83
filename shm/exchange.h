// The layout of an exchange: the segment that the ranks of a group on one node share with each
// other, to run collectives on ordinary memory themselves. This header is the specification. A
// change to it needs a new kProtocol.
//
//   +----------------+  0
//   | ExchangeHeader |      each rank's counters, and the signal
//   +----------------+
//   | sums           |      the sum of squares of each task of the current operation
//   +----------------+
//   | cells          |      for each rank, kExchangeRounds sets of one cell for each rank
//   +----------------+
//
// The daemon creates the segment, empty, and gives it to each rank that joins. It never maps it.
// The segment holds no addresses or sizes, so a rank can spoil nothing but its group's results.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "shm/channel.h"

namespace gradbus::shm {

// A larger group would need too much memory for its cells.
inline constexpr int kMaxExchangeRanks = 64;
inline constexpr uint64_t kMaxExchangeTasks = uint64_t{1} << 17;
// How many rounds may be under way at once.
inline constexpr uint64_t kExchangeRounds = 2;

// The three things that each rank does in a round, in this order; see client/exchange.h.
enum class Phase : uint8_t { kPublish, kCompute, kCollect };

struct ExchangeHeader {
  struct alignas(kCacheLine) Counters {
    std::array<std::atomic<uint64_t>, 3> rounds;  // By phase, over all operations.
    std::atomic<int32_t> cpu;                     // A hint: where the rank last ran.
  };

  alignas(kCacheLine) Signal signal;  // Notified whenever a counter grows.
  std::array<Counters, kMaxExchangeRanks> ranks;
};

// One rank's mapping of an exchange, with accessors for the regions drawn above.
class ExchangeSegment {
 public:
  static bool Serves(int world_size) { return world_size > 1 && world_size <= kMaxExchangeRanks; }
  // It is enough for any smaller group too, since a group may shrink as it forms.
  static size_t Bytes(StagingGeometry staging, int world_size) {
    const size_t set_bytes = (std::min<size_t>(world_size, kRanksPerTask) * staging.slot_bytes) +
                             (2 * kCellPadding * world_size);
    return kCellsOffset + (world_size * kExchangeRounds * set_bytes);
  }

  // Throws unless `file` is a sealed memfd of the right size.
  ExchangeSegment(int file, StagingGeometry staging, int world_size)
      : slot_bytes_(staging.slot_bytes), segment_(file) {
    if (segment_.size() == Bytes(staging, world_size)) return;
    Throw(ErrorCode::kInvalidArgument, "the exchange has {} bytes, but must have {}",
          segment_.size(), Bytes(staging, world_size));
  }

  ExchangeHeader& header() const { return *reinterpret_cast<ExchangeHeader*>(segment_.data()); }
  double* sums() const { return reinterpret_cast<double*>(segment_.data() + kSumsOffset); }
  // Returns the cell of `rank` for the task of `section` in `round`. It holds one task.
  std::byte* cell(int world_size, int rank, uint64_t round, int section) const {
    const size_t bytes =
        (slot_bytes_ / TasksPerStep(world_size) / kCacheLine * kCacheLine) + kCellPadding;
    const size_t set = (rank * kExchangeRounds) + (round % kExchangeRounds);
    return segment_.data() + kCellsOffset + (((set * world_size) + section) * bytes);
  }

 private:
  // This covers the rounding of a task's length.
  static constexpr size_t kCellPadding = 1024;
  static constexpr size_t kSumsOffset = 2 * kHeaderBytes;
  static constexpr size_t kCellsOffset = kSumsOffset + (kMaxExchangeTasks * sizeof(double));
  static_assert(sizeof(ExchangeHeader) <= kSumsOffset);

  size_t slot_bytes_;
  Segment segment_;
};

}  // namespace gradbus::shm
