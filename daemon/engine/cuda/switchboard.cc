#include "daemon/engine/cuda/switchboard.h"

#include <algorithm>

namespace gradbus::engine::cuda {
namespace {

bool ShareAGpu(const Communicator& a, const Communicator& b) {
  return std::ranges::find_first_of(a.devices(), b.devices()) != a.devices().end();
}

}  // namespace

Switchboard::Turn::Turn(Switchboard& board, const Communicator& communicator,
                        const plan::Claim& claim)
    : board_(board), communicator_(communicator), claim_(claim) {
  LineUp();
}

Switchboard::Turn::~Turn() { board_.line_.erase(place_); }

void Switchboard::Turn::LineUp() {
  const auto yields = [&](const Turn* other) {
    return !other->taken_ && (claim_.Overtakes(other->claim_) ||
                              board_.shares_.Precedes(claim_.tenant, other->claim_.tenant));
  };
  place_ = board_.line_.insert(std::ranges::find_if(board_.line_, yields), this);
}

void Switchboard::Turn::Pass(double bytes) {
  board_.shares_.Charge(claim_.tenant, bytes);
  taken_ = false;
  board_.line_.erase(place_);
  LineUp();
}

bool Switchboard::Turn::Take() {
  const auto in_the_way = [&](const Turn* other) {
    return ShareAGpu(communicator_, other->communicator_);
  };
  const auto holds = [&](const Turn* other) { return other->taken_ && in_the_way(other); };
  // A collective outlives the turn of a group that failed meanwhile.
  const auto running = [&](const auto& other) {
    return other->busy() && ShareAGpu(communicator_, *other);
  };
  taken_ = std::none_of(board_.line_.begin(), place_, in_the_way) &&
           std::ranges::none_of(board_.line_, holds) &&
           std::ranges::none_of(board_.communicators_, running);
  return taken_;
}

// NOLINTNEXTLINE(bugprone-exception-escape): a communicator always has a shared owner.
Switchboard::~Switchboard() {
  for (const auto& communicator : communicators_) {
    communicator->Abort({ErrorCode::kDaemonLost, "gradbusd is exiting"});
  }
}

std::shared_ptr<Communicator> Switchboard::CommunicatorFor(const std::vector<Device*>& devices) {
  for (const auto& communicator : communicators_) {
    if (communicator->regions() == devices && !communicator->failure()) return communicator;
  }
  return Connect(devices, std::nullopt);
}

std::shared_ptr<Communicator> Switchboard::Connect(const Devices& regions,
                                                   std::optional<ncclUniqueId> id) {
  communicators_.push_back(std::make_shared<Communicator>(regions, id, options_, workers_));
  communicators_.back()->Connect();
  return communicators_.back();
}

bool Switchboard::Advance() {
  bool changed = false;
  for (const auto& communicator : communicators_) changed |= communicator->Advance();
  std::erase_if(communicators_, [](const auto& communicator) { return communicator->gone(); });
  return changed;
}

bool Switchboard::quiet() const {
  return std::ranges::all_of(communicators_, [](const auto& each) { return each->idle(); });
}

size_t Switchboard::connected() const {
  return std::ranges::count_if(
      communicators_, [](const auto& each) { return each->ever_connected() && !each->failure(); });
}

}  // namespace gradbus::engine::cuda
