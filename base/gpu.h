// How GPUs and their memory are named between processes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace gradbus {

// Identifies a GPU in every process. Device numbers depend on CUDA_VISIBLE_DEVICES.
struct GpuUuid {
  std::array<uint8_t, 16> bytes{};

  bool operator==(const GpuUuid&) const = default;
};

// Formats the UUID as nvidia-smi prints it.
std::string format_as(const GpuUuid& uuid);

using IpcHandle = std::array<std::byte, 64>;

// Stands for host memory where the daemon otherwise has a GPU's number.
inline constexpr int kHost = -1;

}  // namespace gradbus
