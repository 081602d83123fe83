#pragma once

#include <algorithm>
#include <list>

#include "daemon/engine/cuda/nccl/communicator_pool.h"
#include "daemon/engine/cuda/peer/peer_scheduler.h"
#include "plan/fair_share.h"

namespace gradbus::engine::cuda {

// Decides which collective may use a set of this node's GPUs next.
//
// A GPU takes part in one NCCL call at a time, because two could be launched in different orders on
// different GPUs and deadlock. Only the event loop calls it.
class LaunchScheduler {
 public:
  // One collective's place in the scheduler's queue, for as long as it lives.
  class Reservation {
   public:
    Reservation(LaunchScheduler& scheduler, const Communicator& communicator,
                const plan::Priority& priority)
        : scheduler_(scheduler), communicator_(communicator), priority_(priority) {
      Enqueue();
    }
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation() { scheduler_.queue_.erase(position_); }

    // Takes the communicator's GPUs unless another collective has or precedes it on one of them.
    bool TryAcquire() {
      const auto conflicts = [&](const Reservation* other) {
        return SharesGpu(other->communicator_);
      };
      const auto holds = [&](const Reservation* other) {
        return other->acquired_ && conflicts(other);
      };
      // A NCCL call outlives the reservation of a group that has failed meanwhile.
      const auto running = [&](const auto& other) { return other->busy() && SharesGpu(*other); };
      acquired_ = std::none_of(scheduler_.queue_.begin(), position_, conflicts) &&
                  std::ranges::none_of(scheduler_.queue_, holds) &&
                  std::ranges::none_of(scheduler_.pool_.all(), running);
      return acquired_;
    }

    // Gives the GPUs up after a round that moved `bytes`, and queues for them again.
    void Release(double bytes) {
      scheduler_.shares_.Charge(priority_.tenant, bytes);
      acquired_ = false;
      scheduler_.queue_.erase(position_);
      Enqueue();
    }

   private:
    bool SharesGpu(const Communicator& other) const {
      const Devices& own = communicator_.devices();
      return std::ranges::find_first_of(own, other.devices()) != own.end();
    }

    void Enqueue() {
      const auto yields = [&](const Reservation* other) {
        return !other->acquired_ &&
               (priority_.Overtakes(other->priority_) ||
                scheduler_.shares_.Precedes(priority_.tenant, other->priority_.tenant));
      };
      position_ = scheduler_.queue_.insert(std::ranges::find_if(scheduler_.queue_, yields), this);
    }

    LaunchScheduler& scheduler_;
    const Communicator& communicator_;
    const plan::Priority priority_;
    bool acquired_ = false;
    std::list<const Reservation*>::iterator position_;
  };

  explicit LaunchScheduler(const CommunicatorPool& pool) : pool_(pool) {}

  // Decides whose rounds may begin, among the groups of one node. A job has no reservation while it
  // packs, so the queue alone would hand its share to the others.
  PeerScheduler& admission() { return admission_; }

 private:
  const CommunicatorPool& pool_;
  std::list<const Reservation*> queue_;
  plan::FairShare shares_;
  PeerScheduler admission_;
};

}  // namespace gradbus::engine::cuda
