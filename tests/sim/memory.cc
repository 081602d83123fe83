// A process's device addresses: allocation, virtual memory, IPC and pinned host memory.
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstring>
#include <map>

#include "tests/sim/block.h"
#include "tests/sim/sim.h"

namespace gradbus::sim {
namespace {

constexpr uint64_t kDeviceBit = uint64_t{1} << 56;
constexpr uint64_t kPinnedBit = uint64_t{1} << 57;
constexpr uint64_t kGranule = uint64_t{2} << 20;
constexpr uint64_t kAddressBytes = 4 * Block::kGpuBytes;

enum class Kind : uint8_t { kPlain, kOpened, kVirtual, kPool, kManaged, kPinned };

struct Mapping {
  Kind kind = Kind::kPlain;
  uint64_t bytes = 0;
  std::shared_ptr<Block> block;
  int ordinal = 0;
  bool accessible = true;
  uint64_t id = 0;
  std::pair<pid_t, CUdeviceptr> origin;  // Of one that was opened by handle.
  int opened = 1;
  uint32_t opened_to = 0;  // Of virtual memory: a bit for each other ordinal that may use it.
};

struct Handle {
  pid_t pid;
  CUdeviceptr address;
  std::array<char, 48> block;
};

// Holds the lock of the process's one address space, which is never destroyed.
class Space {
 public:
  struct State {
    std::mutex mutex;
    CUdeviceptr arena = 0;
    std::map<CUdeviceptr, uint64_t> reservations;
    std::map<CUdeviceptr, Mapping> mappings;
    std::map<CUmemGenericAllocationHandle, std::pair<std::shared_ptr<Block>, int>> handles;
    uint64_t last_id = 0;
  };

  State* operator->() { return &state_; }

  // Takes the lowest gap, so that a freed address comes back at once.
  CUdeviceptr Reserve(uint64_t bytes) {
    if (state_.arena == 0) {
      void* arena = mmap(nullptr, kAddressBytes + kGranule, PROT_NONE, kAnonymous, -1, 0);
      state_.arena = (((std::bit_cast<uint64_t>(arena) / kGranule) + 1) * kGranule) | kDeviceBit;
    }
    bytes = (bytes + kGranule - 1) / kGranule * kGranule;
    CUdeviceptr start = state_.arena;
    for (const auto& [taken, size] : state_.reservations) {
      if (taken - start >= bytes) break;
      start = taken + size;
    }
    if (bytes > state_.arena + kAddressBytes - start) return 0;
    state_.reservations[start] = bytes;
    return start;
  }

  Mapping& Map(CUdeviceptr address, Kind kind, const std::shared_ptr<Block>& block, int ordinal) {
    if (mmap(Host(address), block->bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, block->fd,
             0) == MAP_FAILED) {
      std::abort();
    }
    return state_.mappings[address] = {
               kind, block->bytes, block, ordinal, kind != Kind::kVirtual, ++state_.last_id, {}};
  }

  void Unmap(CUdeviceptr address) {
    if (mmap(Host(address), state_.mappings.at(address).bytes, PROT_NONE, kAnonymous | MAP_FIXED,
             -1, 0) == MAP_FAILED) {
      std::abort();
    }
    state_.mappings.erase(address);
  }

  // The one that holds `address`, if any.
  std::pair<const CUdeviceptr, Mapping>* Find(CUdeviceptr address) {
    auto found = state_.mappings.upper_bound(address);
    if (found == state_.mappings.begin()) return nullptr;
    --found;
    return address - found->first < found->second.bytes ? &*found : nullptr;
  }

  // The one that begins at `address`, if it is of this kind.
  Mapping* At(CUdeviceptr address, Kind kind) {
    const auto found = state_.mappings.find(address);
    return found != state_.mappings.end() && found->second.kind == kind ? &found->second : nullptr;
  }

  CUmemGenericAllocationHandle Retain(const std::shared_ptr<Block>& block) {
    state_.handles[block->id].first = block;
    ++state_.handles[block->id].second;
    return block->id;
  }

  static std::byte* Host(CUdeviceptr address) {
    return std::bit_cast<std::byte*>(address & ~(kDeviceBit | kPinnedBit));
  }

 private:
  static constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

  static State& TheState() {
    static auto* const state = new State;
    return *state;
  }

  State& state_ = TheState();
  std::scoped_lock<std::mutex> lock_{state_.mutex};
};

CUdeviceptr Pinned(const void* host) { return std::bit_cast<uint64_t>(host) | kPinnedBit; }

CUresult Allocate(CUdeviceptr* address, size_t bytes, Kind kind) {
  SIM_TRY(CheckContext());
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (Held("gpus-are-full")) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::shared_ptr<Block> block = Block::Create(CurrentContext()->gpu, bytes);
  Space space;
  *address = block ? space.Reserve(bytes) : 0;
  if (*address == 0) return CUDA_ERROR_OUT_OF_MEMORY;
  space.Map(*address, kind, block, CurrentContext()->ordinal);
  return CUDA_SUCCESS;
}

// Waits for the device that the memory at `address` belongs to, if there is any.
void DrainOwner(CUdeviceptr address) {
  if (CUcontext owner = OwnerOf(address)) Drain(owner);
}

CUresult Describe(const std::pair<const CUdeviceptr, Mapping>& found, CUpointer_attribute attribute,
                  void* value) {
  const auto& [start, mapping] = found;
  const auto give = [value](auto answer) {
    std::memcpy(value, static_cast<const void*>(&answer), sizeof(answer));
    return CUDA_SUCCESS;
  };
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(mapping.kind == Kind::kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give(mapping.ordinal);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return give(start);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return give(mapping.id);
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      return give(mapping.block->id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return give(mapping.kind == Kind::kManaged);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return give(mapping.kind == Kind::kPlain);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return give(uintptr_t{mapping.kind == Kind::kPool ? 1U : 0U});
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

bool MayUse(CUcontext context, const Mapping& mapping) {
  if (mapping.ordinal == context->ordinal) return mapping.accessible;
  if (mapping.kind == Kind::kVirtual) return (mapping.opened_to >> context->ordinal & 1) != 0;
  const bool shared = mapping.kind == Kind::kPlain ||
                      (mapping.kind == Kind::kOpened && !Held("handles-stay-local"));
  return shared && (context->peers >> mapping.ordinal & 1) != 0;
}

}  // namespace

CUcontext OwnerOf(CUdeviceptr address) {
  Space space;
  const auto* found = space.Find(address);
  return found != nullptr ? ContextOf(found->second.ordinal) : nullptr;
}

bool IsReachable(CUcontext context, CUdeviceptr address, uint64_t bytes) {
  Space space;
  for (const CUdeviceptr end = address + bytes; address < end;) {
    const auto* found = space.Find(address);
    if (found == nullptr || !MayUse(context, found->second)) return false;
    address = found->first + found->second.bytes;
  }
  return true;
}

std::byte* Reach(CUcontext context, CUdeviceptr address, uint64_t bytes) {
  if (IsReachable(context, address, bytes)) return Space::Host(address);
  context->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
  return nullptr;
}

}  // namespace gradbus::sim

using namespace gradbus::sim;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(google-runtime-int): cuda.h has these types.

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return Allocate(address, bytes, Kind::kPlain);
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream /*stream*/) {
  return Allocate(address, bytes, Kind::kPool);
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t bytes, unsigned /*flags*/) {
  return Allocate(address, bytes, Kind::kManaged);
}

CUresult cuMemFree(CUdeviceptr address) {
  SIM_TRY(CheckContext());
  DrainOwner(address);
  Space space;
  if (!space->mappings.contains(address)) return CUDA_ERROR_INVALID_VALUE;
  if (space->mappings.at(address).block->OpenedAnywhere()) {
    Report("undefined-behaviour", "memory was freed while another process had its handle open");
  }
  space.Unmap(address);
  space->reservations.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  SIM_TRY(CheckContext());
  *total = Block::kGpuBytes;
  *free = Block::kGpuBytes - Block::BytesInUse(CurrentContext()->gpu);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  SIM_TRY(CheckContext());
  Space space;
  const auto* found = space.Find(address);
  if (found == nullptr) return CUDA_ERROR_NOT_FOUND;
  *base = found->first;
  *bytes = found->second.bytes;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (!Initialized()) return CUDA_ERROR_NOT_INITIALIZED;
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    SIM_TRY(CheckContext());
    *static_cast<CUdeviceptr*>(value) = address;
    return IsReachable(CurrentContext(), address, 1) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  }
  Space space;
  const auto* found = space.Find(address);
  return found == nullptr ? CUDA_ERROR_INVALID_VALUE : Describe(*found, attribute, value);
}

// NOLINTNEXTLINE(readability-non-const-parameter)
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  if (!Initialized()) return CUDA_ERROR_NOT_INITIALIZED;
  Space space;
  const auto* found = space.Find((address & kDeviceBit) != 0 ? address : address | kPinnedBit);
  for (unsigned i = 0; found != nullptr && i < count; ++i) {
    SIM_TRY(Describe(*found, attributes[i], values[i]));
  }
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  SIM_TRY(CheckContext());
  Space space;
  const Mapping* mapping = space.At(address, Kind::kPlain);
  if (mapping == nullptr) return CUDA_ERROR_INVALID_VALUE;
  Handle made = {getpid(), address, {}};
  mapping->block->name.copy(made.block.data(), made.block.size() - 1);
  std::memcpy(handle, &made, sizeof(made));
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  SIM_TRY(CheckContext());
  BlockWhileHeld("hold-import-call");
  auto given = std::bit_cast<Handle>(handle);
  given.block.back() = 0;
  const std::shared_ptr<Block> block = Block::Open(given.block.data());
  if (!block || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
  if (given.pid == getpid() || block->gpu != CurrentContext()->gpu || Held("refuse-handles")) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  Space space;
  for (auto& [start, mapping] : space->mappings) {
    if (mapping.origin != std::pair(given.pid, given.address)) continue;
    if (mapping.block->name != block->name) return CUDA_ERROR_ALREADY_MAPPED;
    ++mapping.opened;
    *address = start;
    return CUDA_SUCCESS;
  }
  block->MarkOpened();
  *address = space.Reserve(block->bytes);
  space.Map(*address, Kind::kOpened, block, CurrentContext()->ordinal).origin = {given.pid,
                                                                                 given.address};
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  SIM_TRY(CheckContext());
  DrainOwner(address);
  Space space;
  Mapping* mapping = space.At(address, Kind::kOpened);
  if (mapping == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (--mapping->opened != 0) return CUDA_SUCCESS;
  space.Unmap(address);
  space->reservations.erase(address);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* granularity,
                                       const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *granularity = kGranule;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  CUcontext owner = ContextOf(properties->location.id);
  if (bytes % kGranule != 0 || owner == nullptr) return CUDA_ERROR_INVALID_VALUE;
  const std::shared_ptr<Block> block = Block::Create(owner->gpu, bytes);
  if (!block || Injected("out-of-memory")) return CUDA_ERROR_OUT_OF_MEMORY;
  block->handle_type = properties->requestedHandleTypes;
  *handle = Space().Retain(block);
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  Space space;
  const auto* found = space.Find(std::bit_cast<CUdeviceptr>(address));
  if (found == nullptr || found->second.kind != Kind::kVirtual) return CUDA_ERROR_INVALID_VALUE;
  *handle = space.Retain(found->second.block);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Space space;
  if (--space->handles.at(handle).second == 0) space->handles.erase(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle handle) {
  *properties = {};
  properties->requestedHandleTypes = Space()->handles.at(handle).first->handle_type;
  return CUDA_SUCCESS;
}

// A fabric handle holds the block's name.
CUresult cuMemExportToShareableHandle(void* shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type,
                                      unsigned long long /*flags*/) {
  const std::shared_ptr<Block> block = Space()->handles.at(handle).first;
  if ((block->handle_type & type) == 0) return CUDA_ERROR_INVALID_VALUE;
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    std::strncpy(static_cast<char*>(shareable), block->name.c_str(), sizeof(CUmemFabricHandle));
  } else {
    *static_cast<int*>(shareable) = block->Export();
  }
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shareable,
                                        CUmemAllocationHandleType type) {
  BlockWhileHeld("hold-import-call");
  std::shared_ptr<Block> block;
  if (type != CU_MEM_HANDLE_TYPE_FABRIC) {
    block = Block::Import(static_cast<int>(std::bit_cast<intptr_t>(shareable)));
  } else if (Held("refuse-handles")) {
    return CUDA_ERROR_NOT_PERMITTED;
  } else {
    const auto* name = static_cast<const char*>(shareable);
    block = Block::Open({name, strnlen(name, sizeof(CUmemFabricHandle))});
  }
  if (!block) return CUDA_ERROR_INVALID_VALUE;
  *handle = Space().Retain(block);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t /*alignment*/,
                             CUdeviceptr /*wanted*/, unsigned long long /*flags*/) {
  if (bytes == 0 || bytes % kGranule != 0) return CUDA_ERROR_INVALID_VALUE;
  *address = Space().Reserve(bytes);
  return *address == 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t /*bytes*/) {
  Space space;
  if (space.Find(address) != nullptr) return CUDA_ERROR_INVALID_VALUE;
  return space->reservations.erase(address) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  SIM_TRY(CheckContext());
  Space space;
  const std::shared_ptr<Block> block = space->handles.at(handle).first;
  if (offset != 0 || bytes != block->bytes || address % kGranule != 0 ||
      space.Find(address) != nullptr || block->gpu != CurrentContext()->gpu) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  space.Map(address, Kind::kVirtual, block, CurrentContext()->ordinal);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access,
                        size_t /*count*/) {
  Space space;
  for (const CUdeviceptr end = address + bytes; address != end;) {
    Mapping* mapping = space.At(address, Kind::kVirtual);
    if (mapping == nullptr || mapping->bytes > end - address) return CUDA_ERROR_INVALID_VALUE;
    int can = 1;
    if (access->location.id != mapping->ordinal)
      SIM_TRY(cuDeviceCanAccessPeer(&can, access->location.id, mapping->ordinal));
    if (can == 0) return CUDA_ERROR_INVALID_DEVICE;
    mapping->accessible |= access->location.id == mapping->ordinal;
    mapping->opened_to |= 1U << access->location.id;
    address += mapping->bytes;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  DrainOwner(address);
  Space space;
  const Mapping* mapping = space.At(address, Kind::kVirtual);
  if (mapping == nullptr || mapping->bytes != bytes) return CUDA_ERROR_INVALID_VALUE;
  space.Unmap(address);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* host, size_t bytes, unsigned flags) {
  SIM_TRY(CheckContext());
  Space space;
  if (space.Find(Pinned(host)) != nullptr) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  const bool mapped = (flags & CU_MEMHOSTREGISTER_DEVICEMAP) != 0;
  space->mappings[Pinned(host)] = {Kind::kPinned, bytes, {}, CurrentContext()->ordinal,
                                   mapped,        0,     {}};
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* host) {
  DrainOwner(Pinned(host));
  return Space()->mappings.erase(Pinned(host)) == 1 ? CUDA_SUCCESS
                                                    : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemHostAlloc(void** host, size_t bytes, unsigned flags) {
  static_assert(CU_MEMHOSTALLOC_DEVICEMAP == CU_MEMHOSTREGISTER_DEVICEMAP);
  *host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::memset(*host, 0xEE, bytes);  // The driver promises no zeros.
  return cuMemHostRegister(*host, bytes, flags);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned /*flags*/) {
  SIM_TRY(CheckContext());
  *address = Pinned(host);
  return IsReachable(CurrentContext(), *address, 1) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// NOLINTEND(google-runtime-int)
