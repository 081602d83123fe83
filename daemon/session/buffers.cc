#include "daemon/session/buffers.h"

#include <utility>

namespace gradbus::session {
namespace {

class SharedMemory : public Mapping {
 public:
  SharedMemory(int file, int near, QuotaTracker& tracker, uint32_t user, Unmapper& unmapper)
      : count_(tracker, user, Resource::kBuffers, 1),
        segment_(file),
        bytes_(tracker, user, Resource::kMappedBytes, segment_.size()),
        unmapper_(unmapper) {
    data = segment_.data();
    size = segment_.size();
    cpu = near;
  }
  ~SharedMemory() { unmapper_.Drop(std::move(segment_)); }

 private:
  const QuotaTracker::Charge count_;
  shm::Segment segment_;
  const QuotaTracker::Charge bytes_;
  Unmapper& unmapper_;
};

class GpuMemory : public Mapping {
 public:
  GpuMemory(std::shared_ptr<const Mapping> memory, QuotaTracker& tracker, uint32_t user)
      : Mapping(*memory),
        memory_(std::move(memory)),
        count_(tracker, user, Resource::kBuffers, 1),
        bytes_(tracker, user, Resource::kGpuBytes, size) {}

 private:
  const std::shared_ptr<const Mapping> memory_;
  const QuotaTracker::Charge count_;
  const QuotaTracker::Charge bytes_;
};

}  // namespace

std::shared_ptr<const Mapping> MapSharedMemory(int file, int cpu, QuotaTracker& tracker,
                                               uint32_t user, Unmapper& unmapper) {
  return std::make_shared<const SharedMemory>(file, cpu, tracker, user, unmapper);
}

std::shared_ptr<const Mapping> CountGpuMemory(std::shared_ptr<const Mapping> memory,
                                              QuotaTracker& tracker, uint32_t user) {
  return std::make_shared<const GpuMemory>(std::move(memory), tracker, user);
}

}  // namespace gradbus::session
