// Answers the calls of proto/control.proto. That happens on gRPC's threads, many at once, and the
// event loop only copies or changes its state for them.
#pragma once

#include <functional>
#include <memory>

#include "config/store.h"
#include "daemon/cluster/cluster.h"
#include "daemon/control/service.h"
#include "daemon/diagnostics/daemon_status.h"
#include "daemon/diagnostics/tracer.h"
#include "daemon/lifecycle.h"
#include "daemon/options.h"

namespace gradbus {

// Handlers borrow these. They touch the members after `loop` only on the event loop.
struct ControlDependencies {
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

std::shared_ptr<grpc::Service> CreateControlHandler(const ControlDependencies& dependencies,
                                                    const control::Caller& caller);

// Reloads the config file, and writes the outcome to the log. Keep it off the event loop.
void ReloadConfigFile(const ControlDependencies& dependencies);

}  // namespace gradbus
