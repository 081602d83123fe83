// The interface through which sessions have the CUDA engine map a client's GPU memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/gpu.h"
#include "base/unique_fd.h"

namespace gradbus {

// A client's allocation in the daemon's address space. It stays mapped while the object lives.
struct Mapping {
  std::byte* data = nullptr;
  uint64_t size = 0;
  int gpu = kHost;
  bool staging = false;  // Whether the client stages other memory through it.
  int cpu = -1;          // On the host: where the client claims to have first touched it.
};

// GPU memory as a client describes it: by IPC handle or, for virtual memory, in parts.
struct GpuShare {
  struct Part {
    UniqueFd file;  // If there is none, the part has a fabric handle.
    IpcHandle fabric{};
    uint64_t bytes = 0;
  };

  GpuUuid gpu;
  IpcHandle handle{};
  std::vector<Part> parts;  // They are mapped side by side.
  bool staging = false;
};

// Maps GPU memory. Only the event loop calls it. The driver is slow, so the answers come later, on
// the event loop.
class GpuImporter {
 public:
  using Outcome = std::variant<std::shared_ptr<const Mapping>, Error>;

  virtual ~GpuImporter() = default;

  // Fails with kInvalidArgument if only this memory is at fault, and other memory might do.
  virtual void Import(GpuShare share, std::function<void(Outcome)> done) = 0;

  // Calls `done` once every mapping on `gpu` that has been dropped so far is unmapped.
  virtual void AwaitUnmapping(const GpuUuid& gpu, std::function<void()> done) = 0;
};

}  // namespace gradbus
