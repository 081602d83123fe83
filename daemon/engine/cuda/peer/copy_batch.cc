#include "daemon/engine/cuda/peer/copy_batch.h"

#include <algorithm>

namespace gradbus::engine::cuda {
namespace {

constexpr const char* kAction = "copy between GPUs";

// One call queues them all, and asks the driver to leave the multiprocessors alone even for a copy
// within a GPU.
void QueueTogether(const gpu::Driver& cu, std::span<const PeerCopy> copies, CUstream stream) {
  std::vector<CUdeviceptr> targets;
  std::vector<CUdeviceptr> sources;
  std::vector<size_t> sizes;
  for (const PeerCopy& copy : copies) {
    targets.push_back(copy.to.address);
    sources.push_back(copy.from.address);
    sizes.push_back(copy.bytes);
  }
  CUmemcpyAttributes attributes{};
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  attributes.flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE;
  size_t first = 0;
  size_t failed = 0;
  cu.Check(cu.cuMemcpyBatchAsync(targets.data(), sources.data(), sizes.data(), copies.size(),
                                 &attributes, &first, 1, &failed, stream),
           kAction);
}

void QueueCopies(std::span<const PeerCopy> copies, const GpuOperation& operation, CUstream stream) {
  const Device& from = *operation.Find(copies[0].from.gpu);
  const gpu::Driver& cu = *from.context().driver;
  const gpu::ContextScope scope(from.context());
  const auto is_addressable = [&](const PeerCopy& copy) {
    const Device& to = *operation.Find(copy.to.gpu);
    return &to == &from || to.peers_reach_imports;
  };
  if (cu.cuMemcpyBatchAsync != nullptr && std::ranges::all_of(copies, is_addressable))
    return QueueTogether(cu, copies, stream);
  for (const PeerCopy& copy : copies) {
    cu.Check(cu.cuMemcpyPeerAsync(copy.to.address, operation.Find(copy.to.gpu)->context().handle,
                                  copy.from.address, from.context().handle, copy.bytes, stream),
             kAction);
  }
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory would throw.
CopyBatch::~CopyBatch() {
  for (const Pending& each : pending_) each.stream->Drain(each.mark);
}

void CopyBatch::Start(std::span<const PeerCopy> copies, Device::Copies kind,
                      const GpuOperation& operation) {
  while (!copies.empty()) {
    const int gpu = copies[0].from.gpu;
    const size_t count =
        std::ranges::find_if(copies, [gpu](const PeerCopy& copy) { return copy.from.gpu != gpu; }) -
        copies.begin();
    Pending& pending = pending_.emplace_back(&operation.Find(gpu)->copy_stream(kind));
    QueueCopies(copies.first(count), operation, pending.stream->handle());
    pending.mark = pending.stream->Mark();
    copies = copies.subspan(count);
  }
}

bool CopyBatch::Poll() {
  while (!pending_.empty() && pending_.back().stream->HasReached(pending_.back().mark))
    pending_.pop_back();
  return pending_.empty();
}

}  // namespace gradbus::engine::cuda
