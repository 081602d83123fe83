#include "client/gpu/device_contexts.h"

#include <utility>

#include "client/background_thread.h"
#include "client/gpu/loaded_libraries.h"

namespace gradbus::client {
namespace {

// How often the thread looks for freed memory, and for cleanups whose events are reached.
constexpr Milliseconds kSweepInterval{100};

}  // namespace

const gpu::Context& DeviceContexts::ContextOf(int ordinal) {
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable())
    thread_ = StartBackgroundThread("gradbus-gpu", [this](const auto& stop) { RunThread(stop); });
  if (const auto found = contexts_.find(ordinal); found != contexts_.end()) return found->second;
  return contexts_.emplace(ordinal, gpu::Context::Open(*LoadedDriver(), ordinal)).first->second;
}

void DeviceContexts::CleanUpAfter(const gpu::Context& context, std::vector<CUevent> events,
                                  std::function<void()> cleanup) {
  {
    const std::scoped_lock lock(mutex_);
    cleanups_.push_back({&context, std::move(events), std::move(cleanup)});
  }
  changed_.notify_one();
}

// An event that reports an error counts as reached, since its context runs nothing more.
bool DeviceContexts::TryCleanUp(Cleanup& entry, bool wait) {
  const gpu::Driver& cu = *entry.context->driver;
  const gpu::ContextScope scope(*entry.context);
  for (; !entry.events.empty(); entry.events.pop_back()) {
    CUevent event = entry.events.back();
    if (wait) cu.cuEventSynchronize(event);
    if (cu.cuEventQuery(event) == CUDA_ERROR_NOT_READY) return false;
    cu.cuEventDestroy(event);
  }
  std::exchange(entry.cleanup, nullptr)();
  return true;
}

void DeviceContexts::RunThread(const std::stop_token& stop) {
  const gpu::RelaxedCaptureScope relaxed(*LoadedDriver());
  std::list<Cleanup> waiting;
  for (bool last = false; !last;) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, stop, kSweepInterval, [this] { return !cleanups_.empty(); });
    last = stop.stop_requested();
    waiting.splice(waiting.end(), cleanups_);
    lock.unlock();
    waiting.remove_if([last](Cleanup& entry) { return TryCleanUp(entry, last); });
    try {
      exports_.Sweep();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the trainer's next call meets it too.
    }
  }
}

}  // namespace gradbus::client
