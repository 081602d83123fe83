#pragma once

#include <string>
#include <utility>

#include "daemon/cluster/cluster.h"
#include "daemon/diagnostics/diagnosis.h"
#include "daemon/loop/task_runner.h"

namespace gradbus {

// Writes this node's diagnosis of a job for the job's other nodes. That reads /proc, which can
// block, so it happens on another thread. Only the event loop calls it.
class PeerReporter {
 public:
  // Borrows both.
  PeerReporter(const queue::Queue& queue, TaskQueue& loop)
      : queue_(queue), runner_(loop, "gradbusd-report") {}

  void Diagnose(const std::string& secret, cluster::Cluster::DiagnosisCallback done) {
    const uint64_t job = queue_.JobId(secret);
    if (job == 0 || runner_.unfinished() >= kMaxUnfinished) return done(std::nullopt);
    runner_.Post(secret, [job, status = queue_.Status(queue::Detail::kHistory), now = Clock::now(),
                          done = std::move(done)]() mutable {
      return std::bind_front(std::move(done), DiagnoseForPeers(status, now, job));
    });
  }

 private:
  static constexpr size_t kMaxUnfinished = 16;

  const queue::Queue& queue_;
  TaskRunner runner_;
};

}  // namespace gradbus
