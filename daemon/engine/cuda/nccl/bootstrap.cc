#include "daemon/engine/cuda/nccl/bootstrap.h"

#include <algorithm>
#include <functional>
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

void Bootstrap::BeginStage(Devices devices) {
  using Timestamp = LaunchOrder::Timestamp;
  const Timestamp proposal = entry_.emplace(order_, std::move(devices)).timestamp();
  latest_proposal_.emplace(connections_, std::vector<int>(), Topic::kLaunchOrder, ++stages_,
                           Pack(proposal), TreeReduction::OfValues<Timestamp>(std::ranges::max));
}

bool Bootstrap::MayLaunch() {
  if (!entry_) return true;
  if (latest_proposal_) {
    const std::string* latest = latest_proposal_->Poll();
    if (latest == nullptr) return false;
    entry_->AddProposal(UnpackAs<LaunchOrder::Timestamp>(*latest));
    latest_proposal_.reset();
  }
  return entry_->IsFirst();
}

std::shared_ptr<Communicator> Bootstrap::CommunicatorFor(const std::vector<int>& gpus,
                                                         const Devices& regions) {
  GroupCommunicator& entry = communicators_[gpus];
  if (!entry.id) {
    std::string own;
    if (gpus.front() / kMaxGpusPerNode == topology().here) {
      if (!entry.communicator) entry.communicator = pool_.Create(regions, std::nullopt);
      if (entry.communicator->failure()) return entry.communicator;
      if (entry.communicator->id() == nullptr) return nullptr;
      own = Pack(*entry.communicator->id());
    }
    entry.id.emplace(connections_, NodesOf(gpus), Topic::kNcclId,
                     DigestOf(std::as_bytes(std::span(gpus))), own, TreeReduction::Concatenate);
  }
  const std::string* id = entry.id->Poll();
  if (id == nullptr) return nullptr;
  if (!entry.communicator) entry.communicator = pool_.Create(regions, UnpackAs<ncclUniqueId>(*id));
  return entry.communicator;
}

TreeReduction Bootstrap::ReportOverflow(const std::vector<int>& gpus, bool may_overflow) {
  // Each set of GPUs counts from a number of its own, since sets run side by side.
  return {connections_,
          NodesOf(gpus),
          Topic::kOverflow,
          DigestOf(std::as_bytes(std::span(gpus))) + reports_[gpus]++,
          Pack(static_cast<uint8_t>(may_overflow)),
          TreeReduction::OfValues<uint8_t>(std::bit_or())};
}

std::vector<int> Bootstrap::NodesOf(const std::vector<int>& gpus) {
  std::vector<int> nodes;
  for (const int gpu : gpus) {
    if (nodes.empty() || nodes.back() != gpu / kMaxGpusPerNode)
      nodes.push_back(gpu / kMaxGpusPerNode);
  }
  return nodes;
}

}  // namespace gradbus::engine::cuda
