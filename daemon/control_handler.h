#pragma once

#include <functional>
#include <vector>

#include "config/store.h"
#include "daemon/cluster/cluster.h"
#include "daemon/control/handler.h"
#include "daemon/diagnostics/daemon_status.h"
#include "daemon/diagnostics/merge_reports.h"
#include "daemon/diagnostics/tracer.h"
#include "daemon/lifecycle.h"
#include "daemon/loop/task_queue.h"
#include "daemon/options.h"

namespace gradbus {

// Answers the control service on its threads. The event loop only copies or changes its state.
class ControlHandler final : public control::Handler {
 public:
  // The handler borrows these. It touches those after `loop` only on the event loop.
  struct Dependencies {
    const DaemonOptions& options;
    config::Store& store;
    TaskQueue& loop;
    queue::Queue& queue;
    cluster::Cluster& cluster;
    Tracer& tracer;
    Lifecycle& lifecycle;
    std::function<DaemonStatus(queue::Detail)> status;
    config::Store::Apply apply;
  };

  explicit ControlHandler(Dependencies dependencies);

  void GetStatus(const control::Caller& caller, v1::GetStatusResponse& report) override;
  void Diagnose(const control::Caller& caller, const v1::DiagnoseRequest& request,
                v1::DiagnoseResponse& report) override;
  void Abort(const control::Caller& caller, const v1::AbortRequest& request,
             v1::AbortResponse& report) override;
  void Trace(const control::Caller& caller, const v1::TraceRequest& request,
             const std::function<bool(const v1::TraceResponse&)>& send) override;
  void Examine(v1::ExamineResponse& report) override;
  void GetConfig(v1::GetConfigResponse& report) override;
  void Drain(const control::Caller& caller, const v1::DrainRequest& request,
             v1::DrainResponse& report) override;
  void SetConfig(const v1::SetConfigRequest& request, v1::ConfigChange& report) override;
  void ReloadConfig(v1::ConfigChange& report) override;

  // Reloads the config for SIGHUP, and writes the outcome to the log.
  void Reload();

 private:
  // Throws if the daemon is stopping.
  void OnLoop(const std::function<void()>& task) const;
  // Returns the status with only the jobs that the caller may see.
  DaemonStatus Snapshot(const control::Caller& caller, queue::Detail detail) const;
  std::vector<JobReports> AskOtherNodes(const control::Caller& caller) const;
  void Reconfigure(const std::function<config::Store::Change(const config::Store::Apply&)>& change,
                   v1::ConfigChange& report) const;

  const Dependencies deps_;
};

}  // namespace gradbus
