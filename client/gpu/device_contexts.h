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

// What a client's groups share of its GPUs: contexts, exports, and a thread that tidies up.
// Any thread may call it.
//
// That thread may block in the driver until a waiting stream is released, so nothing that streams
// wait for may depend on it.
class DeviceContexts {
 public:
  explicit DeviceContexts(std::shared_ptr<Connection> connection)
      : exports_(std::move(connection)) {}

  Exports& exports() { return exports_; }

  // The process must have loaded the driver. The reference stays valid.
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

  // Returns whether it is done with. With `wait` it always is.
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
