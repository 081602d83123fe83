#include "daemon/engine/host/host_engine.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/spin.h"
#include "daemon/engine/host/step.h"
#include "daemon/engine/host/yield_budget.h"
#include "daemon/engine/sliced_executor.h"

namespace gradbus::engine {

namespace {

// After two jobs have taken turns, threads yield between tasks for this long.
constexpr Milliseconds kContentionTime{20};

// Submits each slice of a group's operation to the thread pool as one batch.
// NOLINTNEXTLINE(misc-multiple-inheritance): the batch is a private detail.
class HostExecutor final : public SlicedExecutor, HostEngine::Batch {
 public:
  explicit HostExecutor(HostEngine& engine) : engine_(engine) {}

 private:
  static constexpr uint64_t kMaxSliceTasks = 256;

  uint64_t TasksPerStep() const { return gradbus::TasksPerStep(work().requests.size()); }
  uint64_t MaxSliceSteps() const override { return kMaxSliceTasks / TasksPerStep(); }

  void StartSlice(Range steps) override {
    priority = work().priority();
    if (steps.begin == 0) nodes = engine_.NodesFor(work());
    first_step_ = steps.begin;
    tasks_ = steps.size() * TasksPerStep();
    while (PositionsOf(tasks_ - 1).empty()) --tasks_;
    unfinished_.store(tasks_, std::memory_order_relaxed);
    engine_.Submit(*this, tasks_);
  }

  bool TryFinishSlice(OpStats& stats) override {
    if (unfinished_.load(std::memory_order_acquire) != 0) return false;
    for (uint64_t task = 0; task < tasks_; ++task) stats += task_stats_[task];
    return true;
  }

  void CancelSlice() override {
    unfinished_.fetch_sub(engine_.Withdraw(*this), std::memory_order_relaxed);
    while (unfinished_.load(std::memory_order_acquire) != 0) sched_yield();
  }

  bool RunTask(uint64_t task) override {
    task_stats_[task] = RunStep(work(), StepOf(task), PositionsOf(task));
    return unfinished_.fetch_sub(1, std::memory_order_release) == 1;
  }

  double TrafficOf(uint64_t task) const override {
    return work().plan->TrafficOf(PositionsOf(task).size());
  }

  uint64_t StepOf(uint64_t task) const { return first_step_ + (task / TasksPerStep()); }
  Range PositionsOf(uint64_t task) const {
    return work().plan->steps().Positions(StepOf(task), task % TasksPerStep(), TasksPerStep());
  }

  HostEngine& engine_;
  uint64_t first_step_ = 0;
  uint64_t tasks_ = 0;
  std::atomic<uint64_t> unfinished_ = 0;
  std::array<OpStats, kMaxSliceTasks> task_stats_;
};

}  // namespace

HostEngine::HostEngine(int threads, std::function<void()> on_batch_done, NumaTopology topology)
    : on_batch_done_(std::move(on_batch_done)),
      topology_(std::move(topology)),
      helper_nodes_(topology_.Spread(threads - 1)),
      work_arrived_(topology_.nodes()) {
  for (const int node : helper_nodes_) helpers_.emplace_back(&HostEngine::RunHelper, this, node);
}

HostEngine::~HostEngine() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  for (std::condition_variable& each : work_arrived_) each.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

std::unique_ptr<GroupExecutor> HostEngine::CreateExecutor() {
  return std::make_unique<HostExecutor>(*this);
}

NumaTopology::Nodes HostEngine::NodesFor(const Work& work) const {
  if (topology_.nodes() == 1) return ~NumaTopology::Nodes();
  std::array<int, kMaxRanksPerNode> cpus;
  std::ranges::transform(work.requests, cpus.begin(), &Request::cpu);
  const NumaTopology::Nodes nearest = topology_.Nearest({cpus.data(), work.requests.size()});
  // Distant helpers are better than none.
  const bool staffed = std::ranges::any_of(helper_nodes_, [&](int node) { return nearest[node]; });
  return staffed ? nearest : ~NumaTopology::Nodes();
}

void HostEngine::Submit(Batch& batch, uint64_t tasks) {
  NoteWorkOf(batch.priority.tenant.job);
  if (tasks == 1 && MayRunInline(batch)) {
    batch.RunTask(0);
  } else {
    Enqueue(batch, tasks);
  }
}

void HostEngine::NoteWorkOf(uint64_t job) {
  if (const uint64_t last = std::exchange(last_job_, job); last != job && last != 0) {
    contended_until_.store(Clock::now() + kContentionTime, std::memory_order_relaxed);
  }
}

bool HostEngine::Help() {
  ran_inline_ = false;
  return RunOneTask(kAnyNode);
}

bool HostEngine::MayRunInline(Batch& batch) {
  // Otherwise a job with many groups would keep the event loop for a task of each.
  if (ran_inline_) return false;
  if (has_work_.load(std::memory_order_relaxed)) {
    const std::scoped_lock lock(mutex_);
    const auto ahead = [&](const Batch* other) {
      return shares_.Precedes(other->priority.tenant, batch.priority.tenant);
    };
    if (std::ranges::any_of(runnable_, ahead)) return false;
    shares_.Charge(batch.priority.tenant, batch.TrafficOf(0));
  }
  return ran_inline_ = true;
}

void HostEngine::Enqueue(Batch& batch, uint64_t tasks) {
  // The event loop takes one task itself.
  uint64_t spare = has_work_.load(std::memory_order_relaxed) ? tasks : tasks - 1;
  KeepHelpersOffThisCore();
  const NumaTopology::Nodes nodes = batch.nodes;
  {
    const std::scoped_lock lock(mutex_);
    batch.unclaimed_ = {0, tasks};
    runnable_.push_back(&batch);
    has_work_.store(true, std::memory_order_relaxed);
  }
  for (const int node : helper_nodes_) {
    if (spare == 0 || !nodes[node]) continue;
    --spare;
    work_arrived_[node].notify_one();
  }
}

// Linux tends to wake a thread on the waker's core, where a helper would only take turns with it.
void HostEngine::KeepHelpersOffThisCore() {
  const int cpu = sched_getcpu();
  if (cpu == std::exchange(loop_cpu_, cpu)) return;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  for (size_t i = 0; i < helpers_.size(); ++i) {
    // The daemon's CPUs may have changed since it read the topology.
    cpu_set_t others;
    CPU_AND(&others, &allowed, &topology_.CpusOf(helper_nodes_[i]));
    if (topology_.nodes() == 1 || CPU_COUNT(&others) == 0) others = allowed;
    if (CPU_COUNT(&others) > 1) CPU_CLR(cpu, &others);
    pthread_setaffinity_np(helpers_[i].native_handle(), sizeof(others), &others);
  }
}

uint64_t HostEngine::Withdraw(Batch& batch) {
  const std::scoped_lock lock(mutex_);
  std::erase(runnable_, &batch);
  has_work_.store(!runnable_.empty(), std::memory_order_relaxed);
  return std::exchange(batch.unclaimed_, {}).size();
}

HostEngine::Batch* HostEngine::NextBatch(int node) const {
  Batch* batch = nullptr;
  for (Batch* other : runnable_) {
    if (node != kAnyNode && !other->nodes[node]) continue;
    if (batch == nullptr || other->priority.Overtakes(batch->priority) ||
        shares_.Precedes(other->priority.tenant, batch->priority.tenant)) {
      batch = other;
    }
  }
  return batch;
}

bool HostEngine::RunOneTask(int node) {
  if (!has_work_.load(std::memory_order_relaxed)) return false;
  std::unique_lock lock(mutex_);
  Batch* next = NextBatch(node);
  if (next == nullptr) return false;
  Batch& batch = *next;
  const uint64_t task = batch.unclaimed_.begin++;
  shares_.Charge(batch.priority.tenant, batch.TrafficOf(task));
  // The batch goes to the back, so that the groups of one job take turns.
  std::erase(runnable_, &batch);
  if (!batch.unclaimed_.empty()) runnable_.push_back(&batch);
  if (runnable_.empty()) has_work_.store(false, std::memory_order_relaxed);
  lock.unlock();
  if (batch.RunTask(task) && node != kAnyNode) on_batch_done_();
  thread_local YieldBudget yield_budget;
  const Time now = Clock::now();
  if (now < contended_until_.load(std::memory_order_relaxed)) yield_budget.Yield(now);
  return true;
}

void HostEngine::RunHelper(int node) {
  pthread_setname_np(pthread_self(), "gradbusd-work");
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      work_arrived_[node].wait(lock, [&] { return stopping_ || NextBatch(node) != nullptr; });
      if (stopping_) return;
    }
    for (Time last_task = Clock::now(); Clock::now() - last_task < kYieldTime;) {
      if (RunOneTask(node)) {
        last_task = Clock::now();
      } else {
        sched_yield();
      }
    }
  }
}

}  // namespace gradbus::engine
