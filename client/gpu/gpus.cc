#include "client/gpu/gpus.h"

#include <utility>

#include "client/background_thread.h"
#include "client/gpu/loaded_libraries.h"

namespace gradbus::client {
namespace {

// How often it looks for freed memory, and for streams that are done with what was retired.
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

void Gpus::Retire(const gpu::Context& context, std::vector<CUevent> events,
                  std::function<void()> cleanup) {
  {
    const std::scoped_lock lock(mutex_);
    retired_.push_back({&context, std::move(events), std::move(cleanup)});
  }
  changed_.notify_one();
}

// After an error the context runs nothing more, so that counts as reached.
bool Gpus::TryCleanUp(Retired& retired, bool wait) {
  const gpu::Driver& cu = *retired.context->driver;
  const gpu::ContextScope scope(*retired.context);
  for (; !retired.events.empty(); retired.events.pop_back()) {
    CUevent event = retired.events.back();
    if (wait) cu.cuEventSynchronize(event);
    if (cu.cuEventQuery(event) == CUDA_ERROR_NOT_READY) return false;
    cu.cuEventDestroy(event);
  }
  std::exchange(retired.cleanup, nullptr)();
  return true;
}

void Gpus::RunThread() {
  const gpu::RelaxedCaptureScope relaxed(*LoadedDriver());
  std::list<Retired> waiting;
  for (bool last = false; !last;) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kSweepInterval, [this] { return stopping_ || !retired_.empty(); });
    last = stopping_;
    waiting.splice(waiting.end(), retired_);
    lock.unlock();
    waiting.remove_if([last](Retired& retired) { return TryCleanUp(retired, last); });
    try {
      exports_.Sweep();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the trainer's next call meets it too.
    }
  }
}

}  // namespace gradbus::client
