#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/clock.h"

namespace gradbus {

// What one operation did on this node's GPUs, for the status and the trace.
struct GpuActivity {
  // The bits of `paths`.
  static constexpr uint8_t kOneGpu = 1;
  static constexpr uint8_t kPeerAccess = 2;
  static constexpr uint8_t kNccl = 4;
  // A large operation keeps only this many of its first spans.
  static constexpr size_t kMaxSpans = 64;

  // One phase of one round, on all its GPUs, as the event loop saw it.
  struct Span {
    enum class Kind : uint8_t { kCopies, kBatchWait, kKernels, kNccl };

    Kind kind = Kind::kCopies;
    Time begin;
    Time end;
    uint64_t bytes = 0;
  };

  // Returns nothing if there are none.
  static std::string_view DescribePaths(uint8_t paths) {
    if ((paths & kNccl) != 0) return (paths & kPeerAccess) != 0 ? "peer copies and NCCL" : "NCCL";
    if ((paths & kPeerAccess) != 0) return "peer copies";
    return paths != 0 ? "one GPU" : "";
  }

  uint8_t paths = 0;
  std::vector<Span> spans;
};

inline std::string_view format_as(GpuActivity::Span::Kind kind) {
  using enum GpuActivity::Span::Kind;
  if (kind == kCopies) return "copies";
  if (kind == kBatchWait) return "waits for a batch";
  return kind == kKernels ? "kernels" : "NCCL";
}

}  // namespace gradbus
