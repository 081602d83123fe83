#include "tests/scale/virtual_network.h"

#include <utility>

namespace gradbus::scale {

VirtualNetwork::VirtualNetwork(int nodes, CostModel costs, std::function<void(int)> settle)
    : costs_(costs), settle_(std::move(settle)), nodes_(nodes) {}

// What a pipe holds may own that pipe.
VirtualNetwork::~VirtualNetwork() {
  for (const std::shared_ptr<Pipe>& pipe : holding_) pipe->held.clear();
}

void VirtualNetwork::Spend(int node, Clock::duration time) {
  nodes_[node].busy_until = ClockOf(node) + (time * nodes_[node].slowness);
}

void VirtualNetwork::Schedule(Time time, Action action) {
  events_.push({std::max(time, now_), ++scheduled_, std::move(action)});
}

void VirtualNetwork::At(Time time, int node, Action action) {
  Schedule(time, [this, node, action = std::move(action)] {
    action();
    settle_(node);
  });
}

Time VirtualNetwork::Send(const std::shared_ptr<Pipe>& pipe, size_t bytes, Action arrive) {
  const auto duration = std::chrono::ceil<Clock::duration>(
      std::chrono::duration<double>(static_cast<double>(bytes) / costs_.bytes_per_second));
  Time& link = nodes_[pipe->from].sending_until;
  const Time start = std::max(link, ClockOf(pipe->from));
  link = start + duration;
  // The first byte arrives, and the rest as fast as the receiver's link lets them.
  Schedule(std::max(start, pipe->connected) + costs_.trip,
           [this, pipe, duration, arrive = std::move(arrive)]() mutable {
             Time& receiver = nodes_[pipe->to].receiving_until;
             receiver = std::max(receiver, now_) + duration;
             Schedule(receiver, [this, pipe, arrive = std::move(arrive)]() mutable {
               Deliver(pipe, std::move(arrive));
             });
           });
  return link;
}

void VirtualNetwork::Deliver(const std::shared_ptr<Pipe>& pipe, Action arrive) {
  if (Reaches(pipe->from, pipe->to) && pipe->held.empty()) {
    arrive();
    return settle_(pipe->to);
  }
  if (pipe->held.empty()) holding_.push_back(pipe);
  pipe->held.push_back(std::move(arrive));
}

void VirtualNetwork::Heal() {
  for (Node& node : nodes_) node.side = 0;
  for (const std::shared_ptr<Pipe>& pipe : std::exchange(holding_, {})) {
    for (Action& arrive : std::exchange(pipe->held, {})) Deliver(pipe, std::move(arrive));
  }
}

bool VirtualNetwork::RunUntil(const std::function<bool()>& done, Time limit) {
  while (!done()) {
    if (events_.empty() || events_.top().time > limit) {
      now_ = std::max(now_, limit);
      return false;
    }
    now_ = events_.top().time;
    const Action action = std::move(events_.top().action);
    events_.pop();
    action();
  }
  return true;
}

}  // namespace gradbus::scale
