#include "client/gpu/exports.h"

#include <algorithm>
#include <bit>

namespace gradbus::client {
namespace {

using Sharing = GpuPointer::Sharing;

// The code with which the daemon, too, refuses memory for which other memory might do.
void CheckExported(const gpu::Driver& cu, CUresult result) {
  if (result == CUDA_SUCCESS) return;
  Throw(ErrorCode::kInvalidArgument, "cannot export GPU memory: {}", cu.Describe(result));
}

UniqueFd ExportByDescriptor(const gpu::Driver& cu, CUdeviceptr address) {
  CUmemGenericAllocationHandle handle = 0;
  CheckExported(cu, cu.cuMemRetainAllocationHandle(&handle, std::bit_cast<void*>(address)));
  int fd = -1;
  const CUresult result =
      cu.cuMemExportToShareableHandle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  cu.cuMemRelease(handle);
  CheckExported(cu, result);
  return UniqueFd(fd);
}

}  // namespace

Exports::Location Exports::Locate(const gpu::Context& context, const GpuPointer& pointer,
                                  Range addresses) {
  if (pointer.sharing == Sharing::kNone) return {};
  const std::scoped_lock lock(mutex_);
  FindExtents(*context.driver, pointer, addresses);
  if (extents_.empty()) return {};
  const std::pair key(extents_.front().addresses.begin, extents_.back().addresses.end);
  auto found = exports_.find(key);
  if (found == exports_.end() || found->second.extents != extents_) {
    // The driver refuses to open memory while the daemon still maps what lay there before.
    ReleaseFreed();
    found = exports_.insert_or_assign(key, Export{extents_, TryShare(context)}).first;
  }
  return {{found->second.buffer, addresses.begin - key.first}, addresses.end <= key.second};
}

// Leaves none if the memory must be staged.
void Exports::FindExtents(const gpu::Driver& cu, const GpuPointer& pointer, Range addresses) {
  extents_.clear();
  std::optional<GpuPointer> next = pointer;
  for (uint64_t address = addresses.begin; next; next = GpuPointer::At(address)) {
    CUdeviceptr base = 0;
    size_t size = 0;
    if (next->sharing != pointer.sharing ||
        cu.cuMemGetAddressRange(&base, &size, address) != CUDA_SUCCESS) {
      return;
    }
    if (extents_.size() == kMaxPartsPerBuffer || next->ordinal != pointer.ordinal) {
      return extents_.clear();
    }
    address = base + size;
    extents_.push_back({{base, address}, *next});
    if (address >= addresses.end || pointer.sharing == Sharing::kByHandle) return;
  }
}

uint64_t Exports::TryShare(const gpu::Context& context) {
  try {
    return Share(context, extents_, /*staging=*/false);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInvalidArgument) throw;
    return shm::kStagedBuffer;
  }
}

uint64_t Exports::ShareStaging(const gpu::Context& context, Range addresses) {
  const std::scoped_lock lock(mutex_);
  const Extent extent = {addresses, {.sharing = Sharing::kByDescriptor}};
  return Share(context, {&extent, 1}, /*staging=*/true);
}

uint64_t Exports::Share(const gpu::Context& context, std::span<const Extent> extents,
                        bool staging) {
  connection_->Require(shm::kFeatureGpu, "GPU memory");
  ever_shared_ = true;
  const gpu::Driver& cu = *context.driver;
  shm::ImportGpu import;
  import.buffer = connection_->NewBufferNumber();
  import.gpu = context.uuid;
  import.staging = staging ? 1 : 0;
  if (extents[0].identity.sharing == Sharing::kByHandle) {
    CUipcMemHandle handle{};
    CheckExported(cu, cu.cuIpcGetMemHandle(&handle, extents[0].addresses.begin));
    import.handle = std::bit_cast<IpcHandle>(handle);
    connection_->Call(import, connection_->patience());
    return import.buffer;
  }
  import.parts = extents.size();
  for (const Extent& extent : extents) {
    import.bytes = extent.addresses.size();
    connection_->Call(import, connection_->patience(),
                      ExportByDescriptor(cu, extent.addresses.begin).get());
    ++import.part;
  }
  return import.buffer;
}

template <class Predicate>
void Exports::ReleaseIf(Predicate predicate) {
  std::erase_if(exports_, [&](const auto& entry) {
    if (std::ranges::none_of(entry.second.extents, predicate)) return false;
    if (entry.second.buffer != shm::kStagedBuffer) connection_->Release(entry.second.buffer);
    return true;
  });
}

void Exports::ReleaseFreed() {
  ReleaseIf([](const Extent& extent) {
    return GpuPointer::At(extent.addresses.begin) != extent.identity;
  });
}

void Exports::Sweep() {
  const std::scoped_lock lock(mutex_);
  ReleaseFreed();
}

void Exports::Reconnect(std::shared_ptr<Connection> connection) {
  const std::scoped_lock lock(submitting_, mutex_);
  connection_ = std::move(connection);
  exports_.clear();
}

void Exports::Unshare(uintptr_t address) {
  std::shared_ptr<Connection> connection;
  {
    const std::scoped_lock lock(submitting_, mutex_);
    if (!ever_shared_) return;
    ReleaseIf(
        [&](const Extent& extent) { return address == 0 || extent.addresses.Holds(address); });
    connection = connection_;
  }
  connection->Call(shm::AwaitUnmapping(), connection->patience());
}

}  // namespace gradbus::client
