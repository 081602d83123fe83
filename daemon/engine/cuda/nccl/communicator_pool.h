#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "daemon/engine/cuda/nccl/communicator.h"

namespace gradbus::engine::cuda {

// Owns and polls the daemon's NCCL communicators. There is one for each set of this node's GPUs,
// which belongs to no group and so stays connected when trainers restart. Groups that span nodes
// add their own. Only the event loop calls it.
class CommunicatorPool {
 public:
  // Borrows both.
  CommunicatorPool(const Options& options, DriverTasks& tasks) : options_(options), tasks_(tasks) {}
  CommunicatorPool(const CommunicatorPool&) = delete;
  CommunicatorPool& operator=(const CommunicatorPool&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): a communicator always has a shared owner.
  ~CommunicatorPool() {
    for (const auto& each : all_) each->Abort({ErrorCode::kDaemonLost, "gradbusd is exiting"});
  }

  // Returns the communicator for `devices`, which are in the order of their numbers. It may still
  // be connecting, but it has not failed.
  std::shared_ptr<Communicator> Get(const Devices& devices) {
    for (const auto& each : all_) {
      if (each->regions() == devices && !each->failure()) return each;
    }
    return Create(devices, std::nullopt);
  }

  // Makes a new communicator. If it spans nodes, the caller must abort it in the end.
  std::shared_ptr<Communicator> Create(const Devices& regions, std::optional<ncclUniqueId> id) {
    all_.push_back(std::make_shared<Communicator>(regions, id, options_, tasks_));
    all_.back()->Connect();
    return all_.back();
  }

  // Polls every communicator, and returns whether any changed its state.
  bool Advance() {
    bool changed = false;
    for (const auto& each : all_) changed |= each->Advance();
    std::erase_if(all_, [](const auto& each) { return each->gone(); });
    return changed;
  }

  const std::vector<std::shared_ptr<Communicator>>& all() const { return all_; }
  bool idle() const { return std::ranges::all_of(all_, &Communicator::idle); }
  size_t connected() const {
    return std::ranges::count_if(
        all_, [](const auto& each) { return each->ever_connected() && !each->failure(); });
  }

 private:
  const Options& options_;
  DriverTasks& tasks_;
  std::vector<std::shared_ptr<Communicator>> all_;
};

}  // namespace gradbus::engine::cuda
