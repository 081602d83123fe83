#include "client/snapshot/buffer.h"

#include <algorithm>
#include <array>
#include <functional>
#include <set>
#include <unordered_set>
#include <utility>

#include "base/limits.h"
#include "client/gpu/pointer.h"
#include "client/sized_struct.h"

namespace gradbus::client::snapshot {
namespace {

Buffer ReadBuffer(const gradbus_buffer& given, size_t index) {
  if (given.name == nullptr)
    Throw(ErrorCode::kInvalidArgument, "the name of buffer {} is NULL; give it one", index);
  const std::string_view name = given.name;
  if ((given.flags & ~uint32_t{GRADBUS_REPLICATED | GRADBUS_BACKGROUND}) != 0 ||
      given.reserved != 0) {
    Throw(ErrorCode::kInvalidArgument,
          "the flags of buffer {:?} are {}; pass gradbus_buffer_flag values", name, given.flags);
  }
  if ((given.data == nullptr && given.bytes != 0) || given.bytes > kMaxElementsPerOp) {
    Throw(ErrorCode::kInvalidArgument, "buffer {:?} has {} bytes at {}; pass its memory and size",
          name, given.bytes, given.data);
  }
  const auto pointer =
      given.bytes != 0 ? GpuPointer::At(reinterpret_cast<uintptr_t>(given.data)) : std::nullopt;
  return {.name = name,
          .hash = HashOfName(name),
          .data = static_cast<std::byte*>(given.data),
          .size = given.bytes,
          .gpu = pointer ? std::optional(pointer->ordinal) : std::nullopt,
          .replicated = (given.flags & GRADBUS_REPLICATED) != 0,
          .background = (given.flags & GRADBUS_BACKGROUND) != 0};
}

CUdeviceptr DeviceAddress(const Buffer& buffer, uint64_t begin) {
  return reinterpret_cast<CUdeviceptr>(buffer.data) + begin;
}

}  // namespace

uint64_t HashOfName(std::string_view name) { return std::hash<std::string_view>()(name) | 1; }

std::vector<Buffer> ReadBuffers(const gradbus_buffer* buffers, size_t count) {
  if (count > kMaxSnapshotBuffers) {
    Throw(ErrorCode::kInvalidArgument, "a snapshot holds at most {} buffers, not {}; join some",
          kMaxSnapshotBuffers, count);
  }
  std::vector<Buffer> checked;
  std::unordered_set<uint64_t> names;
  const auto* next = reinterpret_cast<const std::byte*>(buffers);
  for (size_t i = 0; i < count; ++i) {
    const auto given = ReadStruct<gradbus_buffer>(next, "gradbus_buffer");
    next += given.size;
    if (!names.insert(checked.emplace_back(ReadBuffer(given, i)).hash).second) {
      Throw(ErrorCode::kInvalidArgument, "two buffers are named {:?}; give each its own name",
            checked.back().name);
    }
  }
  return checked;
}

Copier::~Copier() {
  for (const auto& [ordinal, stream] : streams_) {
    const gpu::ContextScope scope(*stream.context);
    const gpu::RelaxedCaptureScope relaxed(*stream.context->driver);
    stream.context->driver->cuStreamSynchronize(stream.handle);
    stream.context->driver->cuStreamDestroy(stream.handle);
  }
}

template <class Body>
void Copier::OnStream(int ordinal, Body body) {
  const gpu::Context& context = devices_.ContextOf(ordinal);
  const gpu::Driver& cu = *context.driver;
  const gpu::ContextScope scope(context);
  const gpu::RelaxedCaptureScope relaxed(cu);
  if (!streams_.contains(ordinal)) streams_[ordinal] = {&context, cu.NewUrgentStream()};
  cu.Check(body(cu, streams_[ordinal].handle), "copy a snapshot");
}

void Copier::WaitForProgram(std::span<const Buffer> buffers) {
  std::set<int> gpus;
  for (const Buffer& buffer : buffers) {
    if (buffer.gpu && gpus.insert(*buffer.gpu).second)
      OnStream(*buffer.gpu, [](const gpu::Driver& cu, CUstream) { return cu.cuCtxSynchronize(); });
  }
}

void Copier::CopyOut(const Buffer& buffer, uint64_t begin, std::span<std::byte> to) {
  if (!buffer.gpu) return CopyPastCache({to.data(), {buffer.data + begin, to.size()}});
  OnStream(*buffer.gpu, [&](const gpu::Driver& cu, CUstream stream) {
    return cu.cuMemcpyDtoHAsync(to.data(), DeviceAddress(buffer, begin), to.size(), stream);
  });
}

void Copier::CopyIn(const Buffer& buffer, uint64_t begin, std::span<const std::byte> from) {
  if (!buffer.gpu) return host_copies_.push_back({buffer.data + begin, from});
  OnStream(*buffer.gpu, [&](const gpu::Driver& cu, CUstream stream) {
    return cu.cuMemcpyHtoDAsync(DeviceAddress(buffer, begin), from.data(), from.size(), stream);
  });
}

void Copier::Wait() {
  CopyInParallel(std::exchange(host_copies_, {}));
  for (const auto& [ordinal, unused] : streams_) {
    OnStream(ordinal,
             [](const gpu::Driver& cu, CUstream stream) { return cu.cuStreamSynchronize(stream); });
  }
}

uint64_t Copier::Fingerprint(const Buffer& buffer, uint64_t seed, bool as_on_gpu) {
  std::array<char, 1024> sample{};
  const size_t bytes = std::min<uint64_t>(buffer.size, sample.size());
  // Each run on a GPU is a call of the driver.
  const size_t runs = as_on_gpu || bytes == buffer.size ? 1 : 8;
  const size_t run = bytes / runs;
  const uint64_t stride = buffer.size / runs;
  const uint64_t shift = (seed ^ buffer.hash) % (stride - run + 1);
  const std::span to = std::as_writable_bytes(std::span(sample));
  for (size_t i = 0; i < runs; ++i) CopyOut(buffer, (i * stride) + shift, to.subspan(i * run, run));
  if (buffer.gpu) Wait();
  return std::hash<std::string_view>()({sample.data(), bytes});
}

}  // namespace gradbus::client::snapshot
