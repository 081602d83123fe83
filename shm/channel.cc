#include "shm/channel.h"

namespace gradbus::shm {
namespace {

size_t ResultsOffset(const ChannelGeometry& geometry) {
  return kHeaderBytes + (geometry.ring_slots * kCacheLine);
}

size_t StagingOffset(const ChannelGeometry& geometry) {
  return ResultsOffset(geometry) + (geometry.max_ops * sizeof(Result));
}

}  // namespace

size_t Channel::Bytes(const ChannelGeometry& geometry) {
  return StagingOffset(geometry) + (size_t{geometry.staging.slots} * geometry.staging.slot_bytes);
}

Channel::Channel(int file, const ChannelGeometry& geometry) : geometry_(geometry), segment_(file) {
  if (segment_.size() != Bytes(geometry)) {
    Throw(ErrorCode::kInvalidArgument, "the channel has {} bytes, but the daemon announced {}",
          segment_.size(), Bytes(geometry));
  }
  results_ = reinterpret_cast<Result*>(segment_.data() + ResultsOffset(geometry));
  staging_ = segment_.data() + StagingOffset(geometry);
}

}  // namespace gradbus::shm
