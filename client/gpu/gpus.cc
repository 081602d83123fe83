#include "client/gpu/gpus.h"

#include <utility>

#include "client/background_thread.h"
#include "client/gpu/loaded_libraries.h"

namespace gradbus::client {
namespace {

// How long the daemon may hold on to memory that the trainer has freed.
constexpr Milliseconds kSweepInterval{100};

}  // namespace

Gpus::~Gpus() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

const gpu::Context& Gpus::ContextOf(int ordinal) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable()) thread_ = StartBackgroundThread("gradbus-gpu", [this] { RunThread(); });
  if (const auto found = contexts_.find(ordinal); found != contexts_.end()) return found->second;
  return contexts_.emplace(ordinal, gpu::Context::Open(*LoadedDriver(), ordinal)).first->second;
}

void Gpus::Retire(const gpu::Context& context, std::function<void()> cleanup) {
  {
    const std::scoped_lock lock(mutex_);
    retired_.push_back({&context, std::move(cleanup)});
  }
  changed_.notify_one();
}

void Gpus::RunThread() {
  for (bool last = false; !last;) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kSweepInterval, [this] { return stopping_ || !retired_.empty(); });
    last = stopping_;
    std::vector<Retired> due = std::exchange(retired_, {});
    lock.unlock();
    for (Retired& retired : due) {
      const gpu::ContextScope scope(*retired.context);
      retired.context->driver->cuCtxSynchronize();
      std::exchange(retired.cleanup, nullptr)();
    }
    try {
      exports_.Sweep();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the trainer's next call meets it too.
    }
  }
}

}  // namespace gradbus::client
