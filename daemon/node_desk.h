#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "config/store.h"
#include "daemon/cluster/cluster.h"
#include "daemon/control/desk.h"
#include "daemon/gate.h"
#include "daemon/lifecycle.h"
#include "daemon/mailbox.h"
#include "daemon/node_status.h"
#include "daemon/options.h"
#include "daemon/testimonies.h"
#include "daemon/tracer.h"
#include "daemon/witness.h"

namespace gradbus {

// Answers the control service on its threads. The event loop only copies or changes its state.
class NodeDesk final : public control::Desk {
 public:
  // The desk borrows these. It touches those after the mailbox only on the event loop.
  struct Parts {
    const NodeOptions& options;
    config::Store& store;
    Mailbox& mailbox;
    queue::Queue& queue;
    cluster::Cluster& cluster;
    Witness& witness;
    const Gate& gate;
    Tracer& tracer;
    Lifecycle& lifecycle;
    std::function<NodeStatus(queue::Detail)> status;
    config::Store::Apply apply;
  };

  explicit NodeDesk(Parts parts);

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

  // For SIGHUP, whose only answer is the log.
  void Reload();

 private:
  // Throws if the daemon is stopping.
  void OnLoop(const std::function<void()>& task) const;
  // With only the jobs that the caller may see.
  NodeStatus Snapshot(const control::Caller& caller, queue::Detail detail) const;
  std::vector<Testimonies> AskOtherNodes(const control::Caller& caller) const;
  void Reconfigure(const std::function<config::Store::Change(const config::Store::Apply&)>& change,
                   v1::ConfigChange& report) const;

  const Parts parts_;
};

}  // namespace gradbus
