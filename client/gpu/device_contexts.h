#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "client/connection.h"
#include "client/gpu/exports.h"
#include "gpu/driver.h"

namespace gradbus::client {

// Owns what a client's groups share on its GPUs: the CUDA contexts, the exports, and a thread that
// frees resources once streams are done with them. Any thread may call it.
//
// That thread may block in the driver until a waiting stream is released, so nothing that streams
// wait for may depend on it. The destructor waits for the pending cleanups.
class DeviceContexts {
 public:
  explicit DeviceContexts(std::shared_ptr<Connection> connection)
      : exports_(std::move(connection)) {}

  Exports& exports() { return exports_; }

  // Returns a GPU's context, which lives as long as this object. The driver must be loaded.
  const gpu::Context& ContextOf(int ordinal);

  // Calls `cleanup` with `context` current, once all `events` are reached, and destroys those.
  void CleanUpAfter(const gpu::Context& context, std::vector<CUevent> events,
                    std::function<void()> cleanup);

 private:
  struct Cleanup {
    const gpu::Context* context;
    std::vector<CUevent> events;
    std::function<void()> cleanup;
  };

  // Runs the cleanup and returns true if its events are reached. With `wait` it waits for them.
  static bool TryCleanUp(Cleanup& entry, bool wait);
  void RunThread(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::map<int, gpu::Context> contexts_;
  Exports exports_;  // It borrows the contexts.
  std::list<Cleanup> cleanups_;
  std::jthread thread_;  // Starts with the first context.
};

}  // namespace gradbus::client
