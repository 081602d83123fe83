#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "gpu/driver.h"
#include "gpu/virtual_range.h"
#include "gradbus.hpp"

namespace gradbus::cli {

// GPU memory as a trainer would have it, for `gradbus doctor`. Failures are exceptions. Only the
// thread that made it may use it.
class SelfTestMemory {
 public:
  enum class Kind : uint8_t { kPlain, kVirtual };

  // Returns the GPUs that this process sees, or throws why there are none.
  static std::vector<GpuUuid> Gpus();

  // Holds a copy of `values`, whose size must be a multiple of 2 MiB. Borrows `client`.
  SelfTestMemory(const Client& client, int ordinal, Kind kind, std::span<const float> values);
  ~SelfTestMemory();

  std::span<float> values() const;
  void CopyTo(std::span<float> values) const;

 private:
  const Client& client_;
  const gpu::Context context_;
  const gpu::ContextScope scope_{context_};
  const size_t count_;
  std::optional<gpu::VirtualRange> range_;
  CUdeviceptr address_ = 0;
};

}  // namespace gradbus::cli
