#include "daemon/engine/cuda/peer/peer_access.h"

namespace gradbus::engine::cuda {
namespace {

// Lets `from` use the memory of `to`. It fails for more peers than the hardware takes, too.
bool EnableAccess(const gpu::Context& from, const gpu::Context& to) {
  const gpu::Driver& cu = *from.driver;
  int possible = 0;
  if (cu.cuDeviceCanAccessPeer(&possible, from.device, to.device) != CUDA_SUCCESS || possible == 0)
    return false;
  const gpu::ContextScope scope(from);
  const CUresult result = cu.cuCtxEnablePeerAccess(to.handle, 0);
  return result == CUDA_SUCCESS || result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}

}  // namespace

void PeerAccess::Add(Device& device) {
  const std::scoped_lock lock(mutex_);
  const gpu::Context& own = device.context();
  for (Device* other : devices_) {
    if (!EnableAccess(own, other->context()) || !EnableAccess(other->context(), own)) continue;
    device.peers.at(other->context().ordinal) = true;
    other->peers.at(own.ordinal) = true;
  }
  devices_.push_back(&device);
  for (const auto& [memory, owner] : imports_) Open(*memory, *owner, device);
}

void PeerAccess::Add(const Import& memory, Device& owner) {
  const std::scoped_lock lock(mutex_);
  for (const Device* other : devices_) Open(memory, owner, *other);
  imports_[&memory] = &owner;
}

void PeerAccess::Remove(const Import& memory) {
  const std::scoped_lock lock(mutex_);
  imports_.erase(&memory);
}

void PeerAccess::Open(const Import& memory, Device& owner, const Device& other) {
  if (owner.peers.at(other.context().ordinal) && !memory.OpenTo(other.context()))
    owner.peers_reach_imports = false;
}

}  // namespace gradbus::engine::cuda
