#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "daemon/engine/cuda/kernel_stream.h"
#include "daemon/engine/cuda/options.h"
#include "gpu/driver.h"
#include "plan/fair_share.h"

namespace gradbus::engine::cuda {

// A GPU that the daemon has opened. It stays open. A worker thread makes it; after that only the
// event loop calls it, except where noted.
class Device {
 public:
  Device(const gpu::Driver& driver, int ordinal, const Options& options);

  // Any thread may call these.
  const gpu::Context& context() const { return context_; }
  const std::string& name() const { return name_; }

  // These mark the time during which a tenant has work for this GPU. Enter() borrows `tenant`.
  void Enter(const plan::Tenant& tenant) { contenders_.push_back(&tenant); }
  void Leave(const plan::Tenant& tenant) { std::erase(contenders_, &tenant); }
  void Charge(const plan::Tenant& tenant, double bytes) { shares_.Charge(tenant, bytes); }
  // Lends a stream. Returns null while all are lent, or while another job with work here has had
  // less than its share.
  KernelStream* Borrow(const plan::Tenant& tenant);
  void Return(KernelStream* stream) { spare_.push_back(stream); }

  // The collective that has reserved this GPU uses these.
  KernelStream& nccl_stream() { return streams_.front(); }
  CUdeviceptr nccl_buffer() const { return nccl_buffer_; }
  // Worker threads call this before they make a communicator.
  void AllocateNcclBuffer(uint64_t bytes);

  // Why this process can use the GPU no more, as far as is known.
  const std::optional<Error>& fault() const { return fault_; }
  // Checks whether the GPU has failed, and sets fault(). Call it after any error.
  void Diagnose();

  uint64_t mapped_buffers = 0;
  uint64_t mapped_bytes = 0;

 private:
  const gpu::Context context_;
  std::string name_;
  const Module module_;
  std::deque<KernelStream> streams_;
  std::vector<KernelStream*> spare_;
  std::vector<const plan::Tenant*> contenders_;
  plan::FairShare shares_;
  std::mutex allocating_;
  CUdeviceptr nccl_buffer_ = 0;
  std::optional<Error> fault_;
};

// The open GPUs by number; null for the others.
using Devices = std::vector<Device*>;

}  // namespace gradbus::engine::cuda
