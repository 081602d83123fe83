// The program's buffers, and how bytes get out of and into them, on the host and on GPUs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "client/gpu/device_contexts.h"
#include "client/host_copy.h"
#include "client/include/gradbus.h"

namespace gradbus::client::snapshot {

// Returns the hash under which a snapshot lists a buffer. It is never kPlaceholderName.
uint64_t HashOfName(std::string_view name);

// A checked gradbus_buffer.
struct Buffer {
  std::string_view name;  // Valid only during the program's call.
  uint64_t hash = 0;
  std::byte* data = nullptr;
  uint64_t size = 0;
  std::optional<int> gpu;
  bool replicated = false;
  bool background = false;
};

// Checks the program's array, and throws if it is not valid.
std::vector<Buffer> ReadBuffers(const gradbus_buffer* buffers, size_t count);

// Copies between buffers and the host's memory. A copy on a GPU runs on a stream of its own, beside
// the program's work. It is done only after Wait(), and so is any copy into a buffer. One thread at
// a time may call it.
class Copier {
 public:
  // Borrows `devices`.
  explicit Copier(DeviceContexts& devices) : devices_(devices) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  // Waits for the copies too, so it must go before their memory does.
  ~Copier();

  // Waits for all work that is queued on the buffers' GPUs.
  void WaitForProgram(std::span<const Buffer> buffers);
  void CopyOut(const Buffer& buffer, uint64_t begin, std::span<std::byte> to);
  void CopyIn(const Buffer& buffer, uint64_t begin, std::span<const std::byte> from);
  void Wait();

  // Returns a hash of a few short runs of the buffer. Where they lie depends on `seed`, so that a
  // difference that one commit misses is found by a later one.
  uint64_t Fingerprint(const Buffer& buffer, uint64_t seed, bool as_on_gpu);

 private:
  struct Stream {
    const gpu::Context* context;
    CUstream handle;
  };

  // Calls `body` with the driver and the stream of that GPU, and checks its result.
  template <class Body>
  void OnStream(int ordinal, Body body);

  DeviceContexts& devices_;
  std::map<int, Stream> streams_;
  std::vector<HostCopy> host_copies_;  // Those into buffers that Wait() has yet to make.
};

}  // namespace gradbus::client::snapshot
