#include "daemon/engine/cuda/import.h"

#include <bit>

namespace gradbus::engine::cuda {

Import::Import(const gpu::Context& context, const GpuShare& share) : context_(context) {
  const gpu::ContextScope scope(context_);
  if (share.parts.empty()) {
    OpenHandle(share.handle);
  } else {
    MapParts(share);
  }
  data = std::bit_cast<std::byte*>(address_);
  gpu = context_.ordinal;
  staging = share.staging;
}

Import::~Import() {
  if (range_) return;
  const gpu::ContextScope scope(context_);
  context_.driver->cuIpcCloseMemHandle(address_);
}

// CUDA does not promise that peer access covers memory that was opened by handle, so it is asked.
bool Import::OpenTo(const gpu::Context& peer) const {
  if (range_) return range_->OpenTo(peer);
  const gpu::ContextScope scope(peer);
  CUdeviceptr there = 0;
  return peer.driver->cuPointerGetAttribute(&there, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                            address_) == CUDA_SUCCESS &&
         there == address_;
}

void Import::OpenHandle(const IpcHandle& handle) {
  const gpu::Driver& cu = *context_.driver;
  CheckOpened(cu.cuIpcOpenMemHandle(&address_, std::bit_cast<CUipcMemHandle>(handle),
                                    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  CUdeviceptr base = 0;
  size_t bytes = 0;
  const CUresult measured = cu.cuMemGetAddressRange(&base, &bytes, address_);
  if (measured != CUDA_SUCCESS) cu.cuIpcCloseMemHandle(address_);
  CheckOpened(measured);
  size = base + bytes - address_;
}

void Import::MapParts(const GpuShare& share) {
  for (const GpuShare::Part& part : share.parts) size += part.bytes;
  gpu::VirtualRange& range = range_.emplace(context_, size);
  for (const GpuShare::Part& part : share.parts) {
    CUmemGenericAllocationHandle handle = 0;
    IpcHandle fabric = part.fabric;
    // The driver takes a descriptor's number as a pointer.
    CheckOpened(context_.driver->cuMemImportFromShareableHandle(
        &handle, part.file ? std::bit_cast<void*>(intptr_t{part.file.get()}) : fabric.data(),
        part.file ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_FABRIC));
    // The driver refuses to map more than the allocation has.
    range.Append(handle, part.bytes);
  }
  address_ = range.address();
}

void Import::CheckOpened(CUresult result) const {
  if (result == CUDA_SUCCESS) return;
  Throw(ErrorCode::kInvalidArgument,
        "gradbusd cannot open memory on {}: {}; let it share the trainer's PID and IPC namespaces, "
        "and for fabric handles its IMEX channel",
        context_.uuid, context_.driver->Describe(result));
}

}  // namespace gradbus::engine::cuda
