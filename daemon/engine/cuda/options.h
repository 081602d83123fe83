#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "base/clock.h"

namespace gradbus::engine::cuda {

struct Options {
  std::string nccl_library;
  // Sends ranks that all share one GPU through NCCL too, so that one GPU can test that path.
  bool always_nccl = false;
  // Copies between ranks that share a GPU as if each had its own, for the same reason.
  bool always_copy = false;
  // How long a kernel, a collective or a call into the driver may take.
  Milliseconds timeout{};
  uint64_t step_bytes = 0;         // The sizes at which the engine changes its ways follow this.
  uint64_t copy_buffer_bytes = 0;  // The memory on each GPU to which its peers copy inputs.
  uint64_t nccl_buffer_bytes = 0;  // The memory on each GPU that NCCL works in.
  bool require_gpu = false;        // Refuses to start without one.
  std::function<void(std::string_view)> log;
  std::function<void(std::string_view)> log_error;
};

}  // namespace gradbus::engine::cuda
