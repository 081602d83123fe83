#include "daemon/engine/cuda/nccl/bootstrap.h"

#include <set>
#include <utility>

#include "daemon/engine/cuda/multi_gpu_plan.h"
#include "daemon/engine/wire_format.h"

namespace gradbus::engine::cuda {

using Topic = Connections::Topic;

// NOLINTNEXTLINE(bugprone-exception-escape): a communicator always has a shared owner.
Bootstrap::~Bootstrap() {
  for (const auto& [gpus, entry] : communicators_) {
    if (entry.communicator) entry.communicator->Abort({ErrorCode::kAborted, "its group has ended"});
  }
}

void Bootstrap::BeginSlice(Devices devices) {
  ordered_ = false;
  const LaunchOrder::Timestamp proposal = entry_.emplace(order_, std::move(devices)).timestamp();
  connections_.SendAll(Topic::kLaunchOrder, ++slices_, Pack(proposal));
}

bool Bootstrap::MayLaunch() {
  if (!entry_) return false;
  for (const Connections::Message& message : connections_.TakeAll(Topic::kLaunchOrder, slices_)) {
    std::string_view bytes = message.bytes;
    LaunchOrder::Timestamp proposal;
    Unpack(bytes, proposal);
    entry_->AddProposal(proposal);
    ordered_ = true;
  }
  return ordered_ && entry_->IsFirst();
}

std::shared_ptr<Communicator> Bootstrap::CommunicatorFor(const std::vector<int>& gpus,
                                                         const Devices& regions) {
  GroupCommunicator& entry = communicators_[gpus];
  if (entry.id_shared) return entry.communicator;
  const uint64_t name = DigestOf(std::as_bytes(std::span(gpus)));
  const int root = gpus.front() / kGpusPerNode;
  if (root != topology().here) {
    if (const auto message = connections_.Take(root, Topic::kNcclId, name)) {
      std::string_view bytes = message->bytes;
      ncclUniqueId id;
      Unpack(bytes, id);
      entry = {pool_.Create(regions, id), true};
    }
    return entry.communicator;
  }
  if (!entry.communicator) entry.communicator = pool_.Create(regions, std::nullopt);
  if (const ncclUniqueId* id = entry.communicator->id()) {
    std::set<int> nodes;
    for (const int gpu : gpus) nodes.insert(gpu / kGpusPerNode);
    nodes.erase(root);
    for (const int node : nodes) connections_.Send(node, Topic::kNcclId, name, Pack(*id));
    entry.id_shared = true;
  }
  return entry.communicator;
}

}  // namespace gradbus::engine::cuda
