#pragma once

#include <map>
#include <mutex>

#include "daemon/engine/cuda/device.h"
#include "daemon/engine/cuda/import.h"

namespace gradbus::engine::cuda {

// Enables peer access between the GPUs that the daemon has opened, for its own memory and its
// clients', and records the outcome in each Device. It may block, so only worker threads call it.
class PeerAccess {
 public:
  // These borrow their arguments. A GPU stays for good, and memory until Remove().
  void Add(Device& device);
  void Add(const Import& memory, Device& owner);
  void Remove(const Import& memory);

 private:
  static void Open(const Import& memory, Device& owner, const Device& other);

  std::mutex mutex_;
  Devices devices_;
  std::map<const Import*, Device*> imports_;
};

}  // namespace gradbus::engine::cuda
