#include "daemon/engine/cuda/nccl/bootstrap.h"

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
    for (const int node : PeersOf(gpus)) connections_.Send(node, Topic::kNcclId, name, Pack(*id));
    entry.id_shared = true;
  }
  return entry.communicator;
}

void Bootstrap::ReportOverflow(const std::vector<int>& gpus, bool may_overflow) {
  const auto [entry, added] = reports_.try_emplace(gpus);
  OverflowReports& reports = entry->second;
  // Each set of GPUs counts from a number of its own, since sets run side by side.
  reports = {added ? DigestOf(std::as_bytes(std::span(gpus))) : reports.number + 1, PeersOf(gpus),
             may_overflow};
  for (const int node : reports.awaited)
    connections_.Send(node, Topic::kOverflow, reports.number,
                      Pack(static_cast<uint8_t>(may_overflow)));
}

std::optional<bool> Bootstrap::TakeOverflow(const std::vector<int>& gpus) {
  OverflowReports& reports = reports_.at(gpus);
  std::erase_if(reports.awaited, [&](int node) {
    const auto message = connections_.Take(node, Topic::kOverflow, reports.number);
    if (!message) return false;
    std::string_view bytes = message->bytes;
    uint8_t may_overflow = 0;
    Unpack(bytes, may_overflow);
    reports.may_overflow |= may_overflow != 0;
    return true;
  });
  return reports.awaited.empty() ? std::optional(reports.may_overflow) : std::nullopt;
}

std::vector<int> Bootstrap::PeersOf(const std::vector<int>& gpus) const {
  std::vector<int> nodes;
  for (const int gpu : gpus) {
    const int node = gpu / kGpusPerNode;
    if (node != topology().here && (nodes.empty() || nodes.back() != node)) nodes.push_back(node);
  }
  return nodes;
}

}  // namespace gradbus::engine::cuda
