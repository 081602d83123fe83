#include "client/gpu/overlap_tracker.h"

#include <algorithm>

#include "base/limits.h"

namespace gradbus::client {
namespace {

bool Intersect(const std::vector<Range>& some, const std::vector<Range>& others) {
  auto a = some.begin();
  auto b = others.begin();
  while (a != some.end() && b != others.end()) {
    if (!a->Intersect(*b).empty()) return true;
    ++(a->begin < b->begin ? a : b);
  }
  return false;
}

}  // namespace

uint16_t OverlapTracker::Add(const LocalOp& op, uint64_t sequence, uint64_t completed) {
  Footprint own = {sequence, {}, {}};
  const auto note = [](const auto& side, std::vector<Range>& ranges) {
    const auto begin = reinterpret_cast<uintptr_t>(side.data);
    if (side.bytes != 0) ranges.push_back({begin, begin + side.bytes});
  };
  for (const LocalTensor& tensor : op.tensors()) {
    note(tensor.input, own.read);
    note(tensor.output, own.written);
    note(tensor.accumulator, own.written);
  }
  for (std::vector<Range>* ranges : {&own.read, &own.written})
    std::ranges::sort(*ranges, {}, &Range::begin);

  while (!recent_.empty() && (recent_[0].sequence <= completed ||
                              sequence - recent_[0].sequence >= kMaxGpuOpsInFlight)) {
    recent_.pop_front();
  }
  uint64_t overlaps = kMaxGpuOpsInFlight - 1;
  for (const Footprint& earlier : recent_) {
    if (Intersect(earlier.written, own.written) || Intersect(earlier.written, own.read) ||
        Intersect(earlier.read, own.written)) {
      overlaps = sequence - earlier.sequence - 1;
    }
  }
  recent_.push_back(std::move(own));
  return overlaps;
}

}  // namespace gradbus::client
