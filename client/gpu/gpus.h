#pragma once

#include <condition_variable>
#include <functional>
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
// That thread may block in the driver until a waiting stream is released, so it cannot be the
// watchdog, which releases them.
class Gpus {
 public:
  explicit Gpus(std::shared_ptr<Connection> connection) : exports_(std::move(connection)) {}
  // Waits for what was retired.
  ~Gpus();

  Exports& exports() { return exports_; }

  // The process must have loaded the driver. The reference stays valid.
  const gpu::Context& ContextOf(int ordinal);

  // Calls `cleanup` with `context` current, once all work now queued in it has run.
  void Retire(const gpu::Context& context, std::function<void()> cleanup);

 private:
  struct Retired {
    const gpu::Context* context;
    std::function<void()> cleanup;
  };

  void RunThread();

  Exports exports_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, gpu::Context> contexts_;
  std::vector<Retired> retired_;
  bool stopping_ = false;
  std::thread thread_;  // Starts with the first context.
};

}  // namespace gradbus::client
