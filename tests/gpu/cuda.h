// A trainer's own use of a GPU, for the tests and the benchmark.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "gpu/driver.h"

#define GRADBUS_TRAINER_FUNCTIONS(X) \
  X(cuGraphDestroy)                  \
  X(cuGraphExecDestroy)              \
  X(cuGraphInstantiateWithFlags)     \
  X(cuGraphLaunch)                   \
  X(cuMemAllocAsync)                 \
  X(cuMemAllocManaged)               \
  X(cuMemGetInfo)                    \
  X(cuStreamBeginCapture)            \
  X(cuStreamEndCapture)

namespace gradbus::test {

enum class Allocation : uint8_t {
  kPlain,    // From cuMemAlloc, and passed to `share`.
  kVirtual,  // In parts of kPartBytes, as PyTorch's expandable segments are.
  kFabric,   // The same, with fabric handles.
  // These are staged.
  kUnshared,
  kPrivateVirtual,
  kPool,
  kManaged,
};
inline constexpr uint64_t kPartBytes = uint64_t{2} << 20;

template <class T>
CUdeviceptr AddressOf(std::span<T> memory) {
  return std::bit_cast<CUdeviceptr>(memory.data());
}

// Makes a GPU's context the calling thread's. Failures throw. Memory lasts until it is freed.
class Cuda : Symbols {
 public:
  explicit Cuda(int ordinal = 0);

  const gpu::Driver& driver() const { return driver_; }
  const gpu::Context& context() const { return context_; }
  void Check(CUresult result) const { driver_.Check(result, "use the GPU as a trainer"); }

  std::span<std::byte> AllocateBytes(size_t bytes, Allocation kind);
  template <class T>
  std::span<T> Allocate(size_t count, T value, Allocation kind = Allocation::kPlain) {
    const std::span memory(reinterpret_cast<T*>(AllocateBytes(count * sizeof(T), kind).data()),
                           count);
    Fill(memory, value);
    return memory;
  }
  // Give a virtual-memory part other physical memory, or none.
  void MapPart(CUdeviceptr address, Allocation kind = Allocation::kVirtual);
  void UnmapPart(CUdeviceptr address) const { Check(driver_.cuMemUnmap(address, kPartBytes)); }
  template <class T>
  void Free(std::span<T> memory) const {
    Check(driver_.cuMemFree(AddressOf(memory)));
  }
  size_t FreeBytes() const;

  // These have finished when they return, and do not wait for streams from NewStream().
  template <class T>
  void Write(std::span<T> to, std::span<const std::type_identity_t<T>> from) const {
    Check(driver_.cuMemcpyHtoD(AddressOf(to), from.data(), from.size_bytes()));
    Synchronize(nullptr);
  }
  template <class T>
  void Fill(std::span<T> memory, std::type_identity_t<T> value) const {
    Write(memory, std::vector<T>(memory.size(), value));
  }
  template <class T>
  std::vector<T> Read(std::span<T> memory) const {
    std::vector<T> values(memory.size());
    Check(driver_.cuMemcpyDtoH(values.data(), AddressOf(memory), memory.size_bytes()));
    return values;
  }

  CUstream NewStream() const;
  template <class T>
  void Copy(std::span<T> to, std::span<T> from, CUstream stream) const {
    Check(driver_.cuMemcpyDtoDAsync(AddressOf(to), AddressOf(from), from.size_bytes(), stream));
  }
  void Synchronize(CUstream stream) const { Check(driver_.cuStreamSynchronize(stream)); }
  bool IsIdle(CUstream stream) const { return driver_.cuStreamQuery(stream) == CUDA_SUCCESS; }

  // Stands for a long computation: the stream's later work waits for Resume().
  void Pause(CUstream stream);
  void Resume() { *resumed_ = pauses_; }

  GRADBUS_TRAINER_FUNCTIONS(GRADBUS_DECLARE_FUNCTION)
  std::function<void(const void*)> share;

 private:
  const gpu::Driver driver_ = gpu::Driver::Load();
  const gpu::Context context_;
  const gpu::ContextScope scope_{context_};
  std::atomic<uint64_t>* resumed_ = nullptr;  // Pinned.
  uint64_t pauses_ = 0;
};

}  // namespace gradbus::test
