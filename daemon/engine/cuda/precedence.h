#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <list>
#include <random>
#include <utility>

#include "daemon/engine/cuda/device.h"

namespace gradbus::engine::cuda {

// The order in which groups that span nodes get this node's GPUs. If two nodes launched two groups'
// collectives in different orders, each would wait for the other for good.
//
// It is Skeen's total order: each node of a group proposes a stamp later than any that it has seen,
// and the latest stands for all. Groups line up only once all their ranks are ready, so none waits
// for another's trainers. Only the event loop calls it.
class Precedence {
 public:
  struct Stamp {
    uint64_t count = 0;
    uint64_t daemon = 0;  // Breaks ties.

    auto operator<=>(const Stamp&) const = default;
  };

  // A place in the line, for as long as it lives.
  class Place {
   public:
    Place(Precedence& order, Devices devices)
        : order_(order),
          devices_(std::move(devices)),
          stamp_{++order.latest_.count, order.latest_.daemon},
          entry_(order.line_.insert(order.line_.end(), this)) {}
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;
    ~Place() { order_.line_.erase(entry_); }

    Stamp stamp() const { return stamp_; }
    void Hear(Stamp proposal) {
      stamp_ = std::max(stamp_, proposal);
      order_.latest_.count = std::max(order_.latest_.count, proposal.count);
    }
    // Call it once all proposals are heard. It then stays true, since stamps only grow.
    bool First() const {
      return std::ranges::none_of(order_.line_, [this](const Place* other) {
        return other->stamp_ < stamp_ &&
               std::ranges::find_first_of(devices_, other->devices_) != devices_.end();
      });
    }

   private:
    Precedence& order_;
    const Devices devices_;
    Stamp stamp_;
    const std::list<const Place*>::iterator entry_;
  };

  Precedence() {
    std::random_device random;
    latest_.daemon = std::uniform_int_distribution<uint64_t>()(random);
  }

 private:
  Stamp latest_;
  std::list<const Place*> line_;
};

}  // namespace gradbus::engine::cuda
