#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "daemon/engine/engine.h"
#include "daemon/loop/numa_topology.h"

namespace gradbus::engine {

// Runs operations on host memory with a pool of threads. A thread takes one task at a time from the
// batch that has the highest priority, so a thread that loses its core holds back only one task,
// and a large operation cannot starve a small one. A task is a step, or a fraction of one in a
// large group.
//
// The daemon's event loop counts as one of the threads: it calls Help() between its polls. Small
// operations thus wake nobody, and no core is left spinning while others work.
//
// Each helper stays on one NUMA node, and takes only the batches whose memory lies near it.
class HostEngine final : public Engine {
 public:
  // A set of numbered tasks that may run at the same time, on any thread.
  class Batch {
   public:
    virtual ~Batch() = default;

    // Runs one task, and returns whether it was the last to finish. The batch may be gone by then.
    virtual bool RunTask(uint64_t task) = 0;
    // Estimates the bytes that the task reads and writes.
    virtual double TrafficOf(uint64_t task) const = 0;

    plan::Priority priority;
    NumaTopology::Nodes nodes = ~NumaTopology::Nodes();  // Those whose helpers may run it.

   private:
    friend HostEngine;

    Range unclaimed_;  // Guarded by the engine's mutex.
  };

  // Starts `threads` - 1 helpers. A helper that finishes a batch calls `on_batch_done`.
  HostEngine(int threads, std::function<void()> on_batch_done,
             NumaTopology topology = NumaTopology::OfMachine());
  ~HostEngine() override;

  std::unique_ptr<GroupExecutor> CreateExecutor() override;

  const NumaTopology& topology() const { return topology_; }
  // Returns the nodes near the inputs of `work`.
  NumaTopology::Nodes NodesFor(const Work& work) const;

  // Borrows `batch` until its tasks have run or are withdrawn. Only the event loop calls these.
  void Submit(Batch& batch, uint64_t tasks);
  // Removes the batch's tasks that no thread has started, and returns their number.
  uint64_t Withdraw(Batch& batch);

  // Runs one task on the calling thread, and returns whether there was one.
  bool Help();

 private:
  void NoteWorkOf(uint64_t job);
  // Whether the event loop may run the batch's only task without queueing it.
  bool MayRunInline(Batch& batch);
  void Enqueue(Batch& batch, uint64_t tasks);
  void KeepHelpersOffThisCore();
  // Returns the batch that a thread of that node runs next, or null. The caller holds the mutex.
  Batch* NextBatch(int node) const;
  bool RunOneTask(int node);
  void RunHelper(int node);

  // Stands for the node of the event loop, which runs any batch.
  static constexpr int kAnyNode = -1;

  const std::function<void()> on_batch_done_;
  const NumaTopology topology_;
  const std::vector<int> helper_nodes_;

  std::mutex mutex_;
  std::vector<std::condition_variable> work_arrived_;  // By node.
  std::vector<Batch*> runnable_;                       // Those with unclaimed tasks.
  plan::FairShare shares_;
  bool stopping_ = false;
  std::atomic<bool> has_work_ = false;  // Mirrors runnable_, so that polling takes no lock.
  std::atomic<Time> contended_until_ = Time();

  uint64_t last_job_ = 0;
  std::vector<std::thread> helpers_;
  int loop_cpu_ = -1;        // Where the event loop last started a slice.
  bool ran_inline_ = false;  // Since the last Help().
};

}  // namespace gradbus::engine
