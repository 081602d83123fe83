#include "daemon/engine/cuda/far_side.h"

#include <set>
#include <utility>

#include "daemon/engine/cuda/route.h"
#include "daemon/plan/note.h"

namespace gradbus::engine::cuda {

using Topic = plan::Post::Topic;

// NOLINTNEXTLINE(bugprone-exception-escape): a communicator always has a shared owner.
FarSide::~FarSide() {
  for (const auto& [gpus, entry] : communicators_) {
    if (entry.communicator) entry.communicator->Abort({ErrorCode::kAborted, "its group has ended"});
  }
}

void FarSide::LineUp(Devices devices) {
  settled_ = false;
  const Precedence::Stamp proposal = place_.emplace(precedence_, std::move(devices)).stamp();
  post_.SendAll(Topic::kGpuOrder, ++slices_, plan::Pack(proposal));
}

bool FarSide::TakeTurn() {
  if (!place_) return false;
  for (const plan::Post::Note& note : post_.TakeAll(Topic::kGpuOrder, slices_)) {
    std::string_view bytes = note.bytes;
    Precedence::Stamp proposal;
    plan::Unpack(bytes, proposal);
    place_->Hear(proposal);
    settled_ = true;
  }
  return settled_ && place_->First();
}

std::shared_ptr<Communicator> FarSide::CommunicatorFor(const std::vector<int>& gpus,
                                                       const Devices& regions) {
  Entry& entry = communicators_[gpus];
  if (entry.announced) return entry.communicator;
  const uint64_t name = plan::DigestOf(std::as_bytes(std::span(gpus)));
  const int founder = gpus.front() / kGpusPerNode;
  if (founder != layout().here) {
    if (const auto note = post_.Take(founder, Topic::kNcclId, name)) {
      std::string_view bytes = note->bytes;
      ncclUniqueId id;
      plan::Unpack(bytes, id);
      entry = {board_.Connect(regions, id), true};
    }
    return entry.communicator;
  }
  if (!entry.communicator) entry.communicator = board_.Connect(regions, std::nullopt);
  if (const ncclUniqueId* id = entry.communicator->id()) {
    std::set<int> nodes;
    for (const int gpu : gpus) nodes.insert(gpu / kGpusPerNode);
    nodes.erase(founder);
    for (const int node : nodes) post_.Send(node, Topic::kNcclId, name, plan::Pack(*id));
    entry.announced = true;
  }
  return entry.communicator;
}

}  // namespace gradbus::engine::cuda
