#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "daemon/engine/cuda/launcher.h"
#include "daemon/engine/cuda/options.h"
#include "daemon/plan/fair_share.h"
#include "gpu/driver.h"

namespace gradbus::engine::cuda {

// A GPU that the daemon has opened. It stays open. A worker thread makes it; after that only the
// event loop calls it, except where noted.
class Device {
 public:
  Device(const gpu::Driver& driver, int ordinal, const Options& options);

  // Any thread may call these.
  const gpu::Context& context() const { return context_; }
  const std::string& name() const { return name_; }

  // A tenant has work for this GPU from Enter(), which borrows it, until Leave().
  void Enter(const plan::Tenant& tenant) { contenders_.push_back(&tenant); }
  void Leave(const plan::Tenant& tenant) { std::erase(contenders_, &tenant); }
  void Charge(const plan::Tenant& tenant, double bytes) { shares_.Charge(tenant, bytes); }
  // Null while all are lent, or another job with work here has had less than its share.
  Launcher* Borrow(const plan::Tenant& tenant);
  void Return(Launcher* launcher) { spare_.push_back(launcher); }

  // Whichever exchange has its turn on this GPU uses these.
  Launcher& exchange_launcher() { return launchers_.front(); }
  CUdeviceptr exchange_memory() const { return exchange_memory_; }
  // Worker threads call this before they make a communicator.
  void AllocateExchangeMemory(uint64_t bytes);

  // Why this process can use the GPU no more, as far as is known.
  const std::optional<Error>& fault() const { return fault_; }
  // Finds out. Call it after any error.
  void Diagnose();

  uint64_t mapped_buffers = 0;
  uint64_t mapped_bytes = 0;

 private:
  const gpu::Context context_;
  std::string name_;
  const Module module_;
  std::deque<Launcher> launchers_;
  std::vector<Launcher*> spare_;
  std::vector<const plan::Tenant*> contenders_;
  plan::FairShare shares_;
  std::mutex allocating_;
  CUdeviceptr exchange_memory_ = 0;
  std::optional<Error> fault_;
};

// The open GPUs by number; null for the others.
using Devices = std::vector<Device*>;

}  // namespace gradbus::engine::cuda
