#pragma once

#include <algorithm>
#include <bitset>
#include <vector>

#include "daemon/engine/cuda/multi_gpu_plan.h"
#include "plan/fair_share.h"

namespace gradbus::engine::cuda {

// Decides whose rounds may begin on this node's GPUs, so that jobs get their fair shares of those.
// Only the event loop calls it.
class PeerScheduler {
 public:
  // One work's place in the scheduler, for as long as it lives. Its owner keeps the fields current.
  class Entry {
   public:
    Entry(PeerScheduler& scheduler, const plan::Tenant& tenant)
        : scheduler_(scheduler), tenant_(tenant) {
      scheduler_.entries_.push_back(this);
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { std::erase(scheduler_.entries_, this); }

    // Returns false while another job that is at work on one of its GPUs has had less than its
    // share.
    bool MayBegin() const {
      return std::ranges::none_of(scheduler_.entries_, [this](const Entry* other) {
        return !other->held && (other->gpus & gpus).any() &&
               scheduler_.shares_.Precedes(other->tenant_, tenant_);
      });
    }
    void Charge(double bytes) { scheduler_.shares_.Charge(tenant_, bytes); }
    // Whether an awaited work needs the memory that this one may hold.
    bool IsInTheWay() const {
      return std::ranges::any_of(scheduler_.entries_, [this](const Entry* other) {
        return other->starved && (other->gpus & gpus).any();
      });
    }

    std::bitset<kMaxGpusPerNode> gpus;  // By ordinal.
    bool held = false;                  // Its kernels wait for their batch.
    bool starved = false;               // It is awaited, but a copy buffer is full.

   private:
    PeerScheduler& scheduler_;
    const plan::Tenant tenant_;
  };

 private:
  std::vector<const Entry*> entries_;
  plan::FairShare shares_;
};

}  // namespace gradbus::engine::cuda
