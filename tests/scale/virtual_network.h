#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <queue>
#include <vector>

#include "base/clock.h"

namespace gradbus::scale {

using Microseconds = std::chrono::microseconds;

// What time costs in the simulation. Kernels and the daemon's own code take none.
struct CostModel {
  Clock::duration trip = Microseconds(50);
  double bytes_per_second = 12.5e9;  // Of each node's link, in each direction.
  // What a node's one core spends, at each end.
  Clock::duration per_message = Microseconds(10);
  Clock::duration per_control_byte = std::chrono::nanoseconds(10);
  Clock::duration per_relayed_item = Microseconds(5);
  Clock::duration per_connection = Microseconds(200);
};

// Nodes with one core and one link each, on a virtual clock. A node's clock runs ahead of the
// network's while its core is busy.
class VirtualNetwork {
 public:
  using Action = std::function<void()>;

  // One direction of a connection. As in TCP, it keeps its order, and holds what a cut link stops.
  struct Pipe {
    int from = 0;
    int to = 0;
    Time connected;
    std::vector<Action> held{};  // NOLINT(readability-redundant-member-init)
  };

  // `settle` is called after each action on a node.
  VirtualNetwork(int nodes, CostModel costs, std::function<void(int node)> settle);
  ~VirtualNetwork();

  const CostModel& costs() const { return costs_; }
  Time now() const { return now_; }
  Time ClockOf(int node) const { return std::max(now_, nodes_[node].busy_until); }
  void Spend(int node, Clock::duration time);

  // Runs an action on a node at that time, or as soon afterwards as its core is free.
  void At(Time time, int node, Action action);
  // Has `arrive` run on the other node. Returns when the last byte leaves this one.
  Time Send(const std::shared_ptr<Pipe>& pipe, size_t bytes, Action arrive);
  // Runs until `done` holds or nothing is left before `limit`. Returns whether it holds.
  bool RunUntil(const std::function<bool()>& done, Time limit);
  bool quiet() const { return events_.empty(); }

  // Nodes reach each other only if they are on the same side. All begin on side 0.
  void SetSide(int node, int side) { nodes_[node].side = side; }
  bool Reaches(int a, int b) const { return nodes_[a].side == nodes_[b].side; }
  // Puts all nodes on one side, and delivers what was held.
  void Heal();
  // Makes a node's core that many times slower.
  void SlowDown(int node, int factor) { nodes_[node].slowness = factor; }

 private:
  struct Node {
    Time busy_until;
    Time sending_until;
    Time receiving_until;
    int side = 0;
    int slowness = 1;
  };
  struct Event {
    bool operator<(const Event& other) const {
      return std::tie(time, number) > std::tie(other.time, other.number);
    }

    Time time;
    uint64_t number = 0;
    mutable Action action;
  };

  void Schedule(Time time, Action action);
  void Deliver(const std::shared_ptr<Pipe>& pipe, Action arrive);

  const CostModel costs_;
  const std::function<void(int)> settle_;
  Time now_ = Time() + std::chrono::hours(1);
  std::vector<Node> nodes_;
  std::priority_queue<Event> events_;
  uint64_t scheduled_ = 0;
  std::vector<std::shared_ptr<Pipe>> holding_;
};

}  // namespace gradbus::scale
