#pragma once

#include <functional>
#include <memory>

#include "daemon/cluster/options.h"
#include "daemon/cluster/peer_network.h"
#include "daemon/loop/poller.h"
#include "daemon/loop/task_queue.h"

namespace gradbus::cluster {

// Returns the network that carries streams over gRPC, whose server starts on first use. It borrows
// the first three arguments, and must outlive its streams. `on_data` gets the data connections that
// arrive on its ports. Throws if the TLS files are unusable.
std::unique_ptr<PeerNetwork> CreateGrpcPeerNetwork(const Options& options, Poller& poller,
                                                   TaskQueue& loop,
                                                   std::function<void(UniqueFd)> on_data);

}  // namespace gradbus::cluster
