#include "daemon/engine/host/host_engine.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/spin.h"
#include "daemon/engine/host/courtesy.h"
#include "daemon/engine/host/step.h"

namespace gradbus::engine {

namespace {

// For so long after two jobs have taken turns, threads reckon with ranks that want their cores.
constexpr Milliseconds kContestedTime{20};

class HostLane final : public plan::Lane, HostEngine::Batch {
 public:
  HostLane(HostEngine& engine, const plan::Tenant& tenant, int world_size)
      : engine_(engine), parts_((world_size + kRanksPerPart - 1) / kRanksPerPart) {
    claim.tenant = tenant;
  }

  uint64_t max_slice() const override { return kMaxSliceTasks / parts_; }

  void Start(const plan::Plan& plan, std::span<const Request* const> ranks, Range steps) override {
    plan_ = &plan;
    claim.kind = plan.spec().kind;
    ranks_ = ranks;
    first_step_ = steps.begin;
    tasks_ = steps.size() * parts_;
    while (PositionsOf(tasks_ - 1).empty()) --tasks_;
    unfinished_.store(tasks_, std::memory_order_relaxed);
    engine_.Submit(*this, tasks_);
  }

  bool TryFinish(OpStats& stats) override {
    if (unfinished_.load(std::memory_order_acquire) != 0) return false;
    for (uint64_t task = 0; task < tasks_; ++task) stats += task_stats_[task];
    return true;
  }

  void Cancel() override {
    unfinished_.fetch_sub(engine_.Withdraw(*this), std::memory_order_relaxed);
    while (unfinished_.load(std::memory_order_acquire) != 0) sched_yield();
  }

 private:
  static constexpr uint64_t kMaxSliceTasks = 256;
  // A step reads and writes every rank. In parts, it holds a thread no longer in a large group.
  static constexpr int kRanksPerPart = 8;

  bool Run(uint64_t task) override {
    task_stats_[task] = RunStep(*plan_, ranks_, StepOf(task), PositionsOf(task));
    return unfinished_.fetch_sub(1, std::memory_order_release) == 1;
  }

  double TrafficOf(uint64_t task) const override {
    return plan_->TrafficOf(PositionsOf(task).size());
  }

  uint64_t StepOf(uint64_t task) const { return first_step_ + (task / parts_); }
  Range PositionsOf(uint64_t task) const {
    return plan_->steps().Positions(StepOf(task), task % parts_, parts_);
  }

  HostEngine& engine_;
  const uint64_t parts_;  // Of a step.
  const plan::Plan* plan_ = nullptr;
  std::span<const Request* const> ranks_;
  uint64_t first_step_ = 0;
  uint64_t tasks_ = 0;
  std::atomic<uint64_t> unfinished_ = 0;
  std::array<OpStats, kMaxSliceTasks> task_stats_;
};

}  // namespace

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

std::unique_ptr<plan::Lane> HostEngine::OpenLane(const plan::Tenant& tenant, int world_size) {
  return std::make_unique<HostLane>(*this, tenant, world_size);
}

void HostEngine::Submit(Batch& batch, uint64_t tasks) {
  NoteWorkOf(batch.claim.tenant.job);
  if (tasks == 1 && TakeTurnAtOnce(batch)) {
    batch.Run(0);
  } else {
    Enqueue(batch, tasks);
  }
}

void HostEngine::NoteWorkOf(uint64_t job) {
  if (const uint64_t last = std::exchange(last_job_, job); last != job && last != 0) {
    contested_until_.store(Clock::now() + kContestedTime, std::memory_order_relaxed);
  }
}

bool HostEngine::Help() {
  ran_at_once_ = false;
  return RunOneTask(/*notify=*/false);
}

bool HostEngine::TakeTurnAtOnce(Batch& batch) {
  // Otherwise a job with many groups would keep the event loop for a task of each.
  if (ran_at_once_) return false;
  if (has_work_.load(std::memory_order_relaxed)) {
    const std::scoped_lock lock(mutex_);
    const auto ahead = [&](const Batch* other) {
      return shares_.Precedes(other->claim.tenant, batch.claim.tenant);
    };
    if (std::ranges::any_of(runnable_, ahead)) return false;
    shares_.Charge(batch.claim.tenant, batch.TrafficOf(0));
  }
  return ran_at_once_ = true;
}

void HostEngine::Enqueue(Batch& batch, uint64_t tasks) {
  // The event loop takes one task itself.
  const uint64_t spare = has_work_.load(std::memory_order_relaxed) ? tasks : tasks - 1;
  {
    const std::scoped_lock lock(mutex_);
    batch.unclaimed_ = {0, tasks};
    runnable_.push_back(&batch);
    has_work_.store(true, std::memory_order_relaxed);
  }
  KeepHelpersOffThisCore();
  const uint64_t wanted = std::min<uint64_t>(spare, helpers_.size());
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

uint64_t HostEngine::Withdraw(Batch& batch) {
  const std::scoped_lock lock(mutex_);
  std::erase(runnable_, &batch);
  has_work_.store(!runnable_.empty(), std::memory_order_relaxed);
  return std::exchange(batch.unclaimed_, {}).size();
}

HostEngine::Batch& HostEngine::NextBatch() const {
  Batch* batch = runnable_.front();
  for (Batch* other : runnable_) {
    if (other->claim.Overtakes(batch->claim) ||
        shares_.Precedes(other->claim.tenant, batch->claim.tenant)) {
      batch = other;
    }
  }
  return *batch;
}

bool HostEngine::RunOneTask(bool notify) {
  if (!has_work_.load(std::memory_order_relaxed)) return false;
  std::unique_lock lock(mutex_);
  if (runnable_.empty()) return false;
  Batch& batch = NextBatch();
  const uint64_t task = batch.unclaimed_.begin++;
  shares_.Charge(batch.claim.tenant, batch.TrafficOf(task));
  // At the back, so that the groups of one job take turns.
  std::erase(runnable_, &batch);
  if (!batch.unclaimed_.empty()) runnable_.push_back(&batch);
  if (runnable_.empty()) has_work_.store(false, std::memory_order_relaxed);
  lock.unlock();
  if (batch.Run(task) && notify) on_slice_done_();
  thread_local Courtesy courtesy;
  const Time now = Clock::now();
  if (now < contested_until_.load(std::memory_order_relaxed)) courtesy.Offer(now);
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
    for (Time last_task = Clock::now(); Clock::now() - last_task < kYieldTime;) {
      if (RunOneTask(/*notify=*/true)) {
        last_task = Clock::now();
      } else {
        sched_yield();
      }
    }
  }
}

}  // namespace gradbus::engine
