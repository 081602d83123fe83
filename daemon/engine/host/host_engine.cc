#include "daemon/engine/host/host_engine.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/spin.h"
#include "daemon/engine/host/step.h"

namespace gradbus::engine {

class HostEngine::HostLane final : public plan::Lane {
 public:
  HostLane(HostEngine& engine, uint64_t job) : urgency{job}, engine_(engine) {}

  uint64_t max_slice() const override { return kMaxSliceSteps; }

  void Start(const plan::Plan& plan, std::span<const Request* const> ranks, Range steps) override {
    plan_ = &plan;
    urgency.kind = plan.spec().kind;
    ranks_ = ranks;
    slice_ = steps;
    unfinished_.store(steps.size(), std::memory_order_relaxed);
    if (steps.size() == 1) {
      Run(steps.begin);
    } else {
      engine_.Enqueue(*this, steps);
    }
  }

  bool TryFinish(OpStats& stats) override {
    if (unfinished_.load(std::memory_order_acquire) != 0) return false;
    for (uint64_t i = 0; i < slice_.size(); ++i) stats += step_stats_[i];
    return true;
  }

  void Cancel() override {
    unfinished_.fetch_sub(engine_.Withdraw(*this), std::memory_order_relaxed);
    while (unfinished_.load(std::memory_order_acquire) != 0) sched_yield();
  }

  // Returns whether that finished the slice. The lane may be gone by then.
  bool Run(uint64_t step) {
    step_stats_[step - slice_.begin] = RunStep(*plan_, ranks_, step);
    return unfinished_.fetch_sub(1, std::memory_order_release) == 1;
  }

  Range unclaimed;  // Guarded by the engine's mutex.
  plan::Urgency urgency;

 private:
  static constexpr uint64_t kMaxSliceSteps = 256;

  HostEngine& engine_;
  const plan::Plan* plan_ = nullptr;
  std::span<const Request* const> ranks_;
  Range slice_;
  std::atomic<uint64_t> unfinished_ = 0;
  std::array<OpStats, kMaxSliceSteps> step_stats_;
};

HostEngine::HostEngine(int threads, std::function<void()> on_slice_done)
    : on_slice_done_(std::move(on_slice_done)) {
  for (int i = 1; i < threads; ++i) helpers_.emplace_back(&HostEngine::RunHelper, this);
}

HostEngine::~HostEngine() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  work_arrived_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

std::unique_ptr<plan::Lane> HostEngine::OpenLane(uint64_t job) {
  return std::make_unique<HostLane>(*this, job);
}

bool HostEngine::Help() { return RunOneStep(/*notify=*/false); }

void HostEngine::Enqueue(HostLane& lane, Range steps) {
  {
    const std::scoped_lock lock(mutex_);
    lane.unclaimed = steps;
    runnable_.push_back(&lane);
    has_work_.store(true, std::memory_order_relaxed);
  }
  KeepHelpersOffThisCore();
  const uint64_t wanted = std::min<uint64_t>(steps.size() - 1, helpers_.size());
  for (uint64_t i = 0; i < wanted; ++i) work_arrived_.notify_one();
}

// Linux tends to wake a thread on the waker's core, where a helper would only take turns with it.
void HostEngine::KeepHelpersOffThisCore() {
  const int cpu = sched_getcpu();
  if (cpu == std::exchange(loop_cpu_, cpu)) return;
  cpu_set_t others;
  if (sched_getaffinity(0, sizeof(others), &others) != 0) return;
  if (CPU_COUNT(&others) > 1) CPU_CLR(cpu, &others);
  for (std::thread& helper : helpers_) {
    pthread_setaffinity_np(helper.native_handle(), sizeof(others), &others);
  }
}

uint64_t HostEngine::Withdraw(HostLane& lane) {
  const std::scoped_lock lock(mutex_);
  std::erase(runnable_, &lane);
  has_work_.store(!runnable_.empty(), std::memory_order_relaxed);
  return std::exchange(lane.unclaimed, {}).size();
}

bool HostEngine::RunOneStep(bool notify) {
  if (!has_work_.load(std::memory_order_relaxed)) return false;
  std::unique_lock lock(mutex_);
  if (runnable_.empty()) return false;
  HostLane* lane = runnable_[turn_++ % runnable_.size()];
  for (HostLane* other : runnable_) {
    if (other->urgency.Overtakes(lane->urgency)) lane = other;
  }
  const uint64_t step = lane->unclaimed.begin++;
  if (lane->unclaimed.empty()) {
    std::erase(runnable_, lane);
    has_work_.store(!runnable_.empty(), std::memory_order_relaxed);
  }
  lock.unlock();
  if (lane->Run(step) && notify) on_slice_done_();
  return true;
}

void HostEngine::RunHelper() {
  pthread_setname_np(pthread_self(), "gradbusd-work");
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      work_arrived_.wait(lock, [this] { return stopping_ || !runnable_.empty(); });
      if (stopping_) return;
    }
    for (Time last_step = Clock::now(); Clock::now() - last_step < kYieldTime;) {
      if (RunOneStep(/*notify=*/true)) {
        last_step = Clock::now();
      } else {
        sched_yield();
      }
    }
  }
}

}  // namespace gradbus::engine
