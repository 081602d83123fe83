#include "base/gpu.h"

#include <fmt/ranges.h>

#include <span>

namespace gradbus {

std::string format_as(const GpuUuid& uuid) {
  const auto part = [&](size_t first, size_t count) {
    return fmt::join(std::span(uuid.bytes).subspan(first, count), "");
  };
  return fmt::format("GPU-{:02x}-{:02x}-{:02x}-{:02x}-{:02x}", part(0, 4), part(4, 2), part(6, 2),
                     part(8, 2), part(10, 6));
}

}  // namespace gradbus
