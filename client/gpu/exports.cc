#include "client/gpu/exports.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "client/gpu/allocator_hooks.h"
#include "client/gpu/shareable_allocations.h"
#include "client/per_process.h"
#include "client/standard_error.h"

namespace gradbus::client {
namespace {

using Sharing = GpuPointer::Sharing;

// A sweep stops after so many extents, since its questions compete with the trainer's for the
// driver.
constexpr size_t kExtentsPerSweep = 512;

struct AllExports {
  std::mutex mutex;
  std::vector<Exports*> list;
};

AllExports& TheExports() { return PerProcess<AllExports>(); }

// Throws kInvalidArgument on failure, as the daemon does. AddExport() then stages the memory.
void CheckExported(const gpu::Driver& cu, CUresult result) {
  if (result == CUDA_SUCCESS) return;
  Throw(ErrorCode::kInvalidArgument, "the driver does not export it: {}", cu.Describe(result));
}

// Exports the virtual memory at `address` as its owner allowed: returns a descriptor, or else puts
// a fabric handle into `import`.
UniqueFd ExportPart(const gpu::Driver& cu, CUdeviceptr address, shm::ImportGpu& import) {
  static_assert(sizeof(CUmemFabricHandle) == sizeof(import.handle));
  CUmemGenericAllocationHandle handle = 0;
  CheckExported(cu, cu.cuMemRetainAllocationHandle(&handle, std::bit_cast<void*>(address)));
  CUmemAllocationProp properties{};
  cu.cuMemGetAllocationPropertiesFromHandle(&properties, handle);
  const bool fabric = properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC;
  import.fabric = fabric ? 1 : 0;
  int fd = -1;
  const CUresult result = cu.cuMemExportToShareableHandle(
      fabric ? static_cast<void*>(import.handle.data()) : &fd, handle,
      fabric ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  cu.cuMemRelease(handle);
  CheckExported(cu, result);
  return UniqueFd(fd);
}

void AwaitUnmapping(Connection& connection, const gpu::Context& context) {
  shm::AwaitUnmapping message;
  message.gpu = context.uuid;
  connection.CallAndPoll(message);
}

}  // namespace

Exports::Exports(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {
  const std::scoped_lock lock(TheExports().mutex);
  TheExports().list.push_back(this);
}

Exports::~Exports() {
  const std::scoped_lock lock(TheExports().mutex);
  std::erase(TheExports().list, this);
}

std::shared_lock<std::shared_mutex> Exports::Hold() {
  if (any_superseded_) {
    const std::unique_lock alone(submitting_, std::try_to_lock);
    const std::scoped_lock lock(mutex_);
    if (alone) ReleaseSuperseded();
  }
  return std::shared_lock(submitting_);
}

Exports::Location Exports::Locate(const gpu::Context& context, const GpuPointer& pointer,
                                  Range addresses, size_t element_bytes) {
  const std::scoped_lock lock(mutex_);
  if (pointer.sharing == Sharing::kNone) {
    return StageAndWarn(StagingCause::kNoHandle,
                        "it is managed or from cudaMallocAsync, and has no IPC handle; use another "
                        "allocator, such as PyTorch's default");
  }
  FindExtents(*context.driver, pointer, addresses);
  if (extents_.empty()) {
    return StageAndWarn(
        StagingCause::kScattered,
        "a tensor spans too many mappings, or several GPUs; map it in larger parts");
  }
  if (const uint64_t end = extents_.back().addresses.end; addresses.end > end) {
    return {{shm::kOverrunBuffer, end - addresses.begin}};
  }
  const Export* found = FindExport();
  if (found == nullptr && pointer.sharing == Sharing::kByHandle && !IsSharingAllowed(pointer)) {
    return StageAndWarn(StagingCause::kNotShared,
                        "it could be freed while the daemon has it open; pass it to gradbus_share "
                        "(client.share in Python), or for PyTorch's tensors import gradbus.torch");
  }
  // Kernels cannot reach an element that is not aligned, but copies can.
  if (addresses.begin % element_bytes != 0) {
    return StageAndWarn(StagingCause::kMisaligned,
                        "a tensor is not aligned to its elements; align it");
  }
  if (found == nullptr) found = &AddExport(context);
  return {{found->buffer, addresses.begin - found->addresses().begin}, /*mappable=*/true};
}

std::optional<shm::BufferRef> Exports::Lookup(Range addresses) {
  const std::scoped_lock lock(mutex_);
  const auto after = exports_.upper_bound(addresses.begin);
  if (after == exports_.begin()) return std::nullopt;
  const Export& found = std::prev(after)->second;
  if (found.addresses().end < addresses.end || found.buffer == shm::kStagedBuffer)
    return std::nullopt;
  return shm::BufferRef{found.buffer, addresses.begin - found.addresses().begin};
}

// Fills extents_ with the extents under `addresses`, or leaves it empty if they must be staged.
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

// Returns the export that covers extents_, if any. Only the last that begins early enough can.
const Exports::Export* Exports::FindExport() const {
  const uint64_t begin = extents_[0].addresses.begin;
  const auto after = exports_.upper_bound(begin);
  if (after == exports_.begin()) return nullptr;
  const Export& candidate = std::prev(after)->second;
  const auto first = std::ranges::lower_bound(
      candidate.extents, begin, {}, [](const Extent& extent) { return extent.addresses.begin; });
  const auto unmatched =
      std::mismatch(extents_.begin(), extents_.end(), first, candidate.extents.end()).first;
  return unmatched == extents_.end() ? &candidate : nullptr;
}

const Exports::Export& Exports::AddExport(const gpu::Context& context) {
  Export added = {&context, extents_};
  const Range addresses = added.addresses();
  contexts_.insert(&context);
  const size_t before = exports_.size();
  ReleaseIf([&](const Extent& extent) {
    return !extent.addresses.Intersect(addresses).empty() &&
           std::ranges::find(extents_, extent) == extents_.end();
  });
  // The driver refuses to open memory while the daemon still maps what lay there before.
  if (exports_.size() != before) AwaitUnmapping(*connection_, context);
  if (extents_[0].identity.sharing == Sharing::kByParts) WatchUnmapping();
  try {
    added.buffer = Share(context, extents_, /*staging=*/false);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInvalidArgument) throw;
    StageAndWarn(StagingCause::kRefused, error.message());
  }
  for (auto inner = exports_.lower_bound(addresses.begin);
       inner != exports_.end() && inner->second.addresses().end <= addresses.end;
       inner = exports_.erase(inner)) {
    if (inner->second.buffer != shm::kStagedBuffer) superseded_.push_back(inner->second.buffer);
  }
  any_superseded_ = !superseded_.empty();
  return exports_.insert_or_assign(addresses.begin, std::move(added)).first->second;
}

Exports::Location Exports::StageAndWarn(StagingCause cause, std::string_view explanation) {
  if (warned_.insert(cause).second) {
    const std::string text = fmt::format(
        "some GPU memory is staged, which costs a copy each way, because {}", explanation);
    PrintLine(text);
    connection_->Warn(text);
  }
  return {.ref = {},
          .mappable = cause != StagingCause::kNoHandle && cause != StagingCause::kNotShared};
}

uint64_t Exports::ShareStaging(const gpu::Context& context, Range addresses) {
  const std::scoped_lock lock(mutex_);
  const Extent extent = {addresses, {.sharing = Sharing::kByParts}};
  return Share(context, {&extent, 1}, /*staging=*/true);
}

uint64_t Exports::Share(const gpu::Context& context, std::span<const Extent> extents,
                        bool staging) {
  const gpu::Driver& cu = *context.driver;
  shm::ImportGpu import;
  import.buffer = connection_->NewBufferNumber();
  import.gpu = context.uuid;
  import.staging = staging ? 1 : 0;
  if (extents[0].identity.sharing == Sharing::kByHandle) {
    CUipcMemHandle handle{};
    CheckExported(cu, cu.cuIpcGetMemHandle(&handle, extents[0].addresses.begin));
    import.handle = std::bit_cast<IpcHandle>(handle);
    connection_->CallAndPoll(import);
    return import.buffer;
  }
  import.parts = extents.size();
  for (const Extent& extent : extents) {
    import.bytes = extent.addresses.size();
    const UniqueFd file = ExportPart(cu, extent.addresses.begin, import);
    connection_->CallAndPoll(import, file.get());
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

void Exports::ReleaseSuperseded() {
  any_superseded_ = false;
  for (const uint64_t buffer : std::exchange(superseded_, {})) connection_->Release(buffer);
}

void Exports::Sweep() {
  std::vector<Extent> freed;
  std::unique_lock lock(mutex_);
  auto next = exports_.lower_bound(sweep_from_);
  for (; next != exports_.end() && freed.size() < kExtentsPerSweep; ++next) {
    freed.insert(freed.end(), next->second.extents.begin(), next->second.extents.end());
  }
  sweep_from_ = next != exports_.end() ? next->first : 0;
  lock.unlock();
  std::erase_if(freed, [](const Extent& extent) {
    return GpuPointer::At(extent.addresses.begin) == extent.identity;
  });
  if (freed.empty() && !any_superseded_) return;
  const std::scoped_lock both(submitting_, mutex_);
  ReleaseSuperseded();
  ReleaseIf([&](const Extent& extent) { return std::ranges::find(freed, extent) != freed.end(); });
}

void Exports::Reconnect(std::shared_ptr<Connection> connection) {
  const std::scoped_lock lock(submitting_, mutex_);
  connection_ = std::move(connection);
  exports_.clear();
  superseded_.clear();
  contexts_.clear();
}

void Exports::Unshare(Range addresses) {
  std::shared_ptr<Connection> connection;
  std::set<const gpu::Context*> contexts;
  {
    const std::scoped_lock lock(submitting_, mutex_);
    ReleaseSuperseded();
    ReleaseIf([&](const Extent& extent) { return !extent.addresses.Intersect(addresses).empty(); });
    connection = connection_;
    contexts = contexts_;
  }
  for (const gpu::Context* context : contexts) AwaitUnmapping(*connection, *context);
}

// Returns the context in which some of `addresses` is exported, or null.
const gpu::Context* Exports::ContextOf(Range addresses) {
  const std::scoped_lock lock(mutex_);
  const auto after = exports_.lower_bound(addresses.end);
  if (after == exports_.begin()) return nullptr;
  const Export& last = std::prev(after)->second;
  return last.addresses().end > addresses.begin ? last.context : nullptr;
}

void Exports::UnshareEverywhere(Range addresses, bool synchronize) {
  const std::scoped_lock lock(TheExports().mutex);
  for (Exports* exports : TheExports().list) {
    const gpu::Context* context = exports->ContextOf(addresses);
    if (context == nullptr) continue;
    // Freeing would wait for the GPU anyway. Waiting first leaves no operation on the memory.
    if (synchronize) {
      const gpu::ContextScope scope(*context);
      context->driver->cuCtxSynchronize();
    }
    try {
      exports->Unshare(addresses);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost daemon cannot be asked.
    }
  }
}

}  // namespace gradbus::client
