#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <list>
#include <random>
#include <utility>

#include "daemon/engine/cuda/device.h"

namespace gradbus::engine::cuda {

// Orders the groups that span nodes and want this node's GPUs, the same way on every node. If two
// nodes launched two groups' collectives in different orders, each would wait for the other for
// good.
//
// It is Skeen's total order: each node of a group proposes a timestamp later than any that it has
// seen, and the latest stands for all. A group enters only once all their ranks are ready, so none
// waits for another's trainers. Only the event loop calls it.
class LaunchOrder {
 public:
  struct Timestamp {
    uint64_t count = 0;
    uint64_t daemon = 0;  // Breaks ties.

    auto operator<=>(const Timestamp&) const = default;
  };

  // One stage's position in the order, for as long as it lives.
  class Entry {
   public:
    Entry(LaunchOrder& order, Devices devices)
        : order_(order),
          devices_(std::move(devices)),
          timestamp_{++order.latest_.count, order.latest_.daemon},
          position_(order.entries_.insert(order.entries_.end(), this)) {}
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { order_.entries_.erase(position_); }

    Timestamp timestamp() const { return timestamp_; }
    void AddProposal(Timestamp proposal) {
      timestamp_ = std::max(timestamp_, proposal);
      order_.latest_.count = std::max(order_.latest_.count, proposal.count);
    }
    // Returns whether no earlier entry wants one of its GPUs. Call it once all proposals are added.
    // It then stays true, since timestamps only grow.
    bool IsFirst() const {
      return std::ranges::none_of(order_.entries_, [this](const Entry* other) {
        return other->timestamp_ < timestamp_ &&
               std::ranges::find_first_of(devices_, other->devices_) != devices_.end();
      });
    }

   private:
    LaunchOrder& order_;
    const Devices devices_;
    Timestamp timestamp_;
    const std::list<const Entry*>::iterator position_;
  };

  LaunchOrder() {
    std::random_device random;
    latest_.daemon = std::uniform_int_distribution<uint64_t>()(random);
  }

 private:
  Timestamp latest_;
  std::list<const Entry*> entries_;
};

}  // namespace gradbus::engine::cuda
