// How GPUs and their memory are named between processes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace gradbus {

// Device numbers depend on each process's CUDA_VISIBLE_DEVICES; these do not.
struct GpuUuid {
  std::array<uint8_t, 16> bytes{};

  bool operator==(const GpuUuid&) const = default;
};

// As nvidia-smi prints it.
std::string format_as(const GpuUuid& uuid);

using IpcHandle = std::array<std::byte, 64>;

// In the daemon, memory lies on the GPU of some number, or here.
inline constexpr int kHost = -1;

}  // namespace gradbus
