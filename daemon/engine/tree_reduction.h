#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "daemon/engine/transport.h"
#include "daemon/engine/wire_format.h"
#include "plan/node_tree.h"

namespace gradbus::engine {

// Combines one short value from each of several nodes, and leaves the same result on all of them.
// It takes one trip for each level of their NodeTree. Only the event loop calls it.
class TreeReduction {
 public:
  // Folds the value of a later subtree into that of the earlier ones.
  using Combine = std::function<void(std::string& so_far, std::string_view next)>;

  // Borrows `connections`. `nodes` lists those that take part in ascending order, or is empty for
  // all. No two reductions of a group may have the same topic and number.
  TreeReduction(Connections& connections, std::vector<int> nodes, Connections::Topic topic,
                uint64_t number, std::string value, Combine combine)
      : connections_(connections),
        nodes_(std::move(nodes)),
        tree_(TreeOf(connections.topology(), nodes_)),
        topic_(topic),
        number_(number),
        combine_(std::move(combine)),
        value_(std::move(value)) {
    SendLevel();
  }

  // Returns the result, or null while it waits for other nodes.
  const std::string* Poll() {
    while (level_ < std::ssize(tree_.levels())) {
      const plan::NodeTree::Level& level = tree_.levels()[level_];
      for (; child_ < level.children; ++child_) {
        std::optional<Connections::Message> message;
        if (child_ != level.own) {
          message =
              connections_.Take(NodeAt(level.PartnerIn(child_, tree_.here())), topic_, number_);
          if (!message) return nullptr;
        }
        const std::string& next = message ? message->bytes : value_;
        if (child_ == 0) {
          so_far_ = next;
        } else {
          combine_(so_far_, next);
        }
      }
      value_.swap(so_far_);
      ++level_;
      child_ = 0;
      SendLevel();
    }
    return &value_;
  }

  // Returns a Combine for values that are one packed T each.
  template <class T, class Function>
  static Combine OfValues(Function fold) {
    return [fold](std::string& so_far, std::string_view next) {
      so_far = Pack(static_cast<T>(fold(UnpackAs<T>(so_far), UnpackAs<T>(next))));
    };
  }
  static void Concatenate(std::string& so_far, std::string_view next) { so_far += next; }

 private:
  static plan::NodeTree TreeOf(const plan::Topology& topology, const std::vector<int>& nodes) {
    if (nodes.empty()) return {topology.nodes(), topology.here};
    return {static_cast<int>(nodes.size()),
            static_cast<int>(std::ranges::lower_bound(nodes, topology.here) - nodes.begin())};
  }
  int NodeAt(int leaf) const { return nodes_.empty() ? leaf : nodes_[leaf]; }

  void SendLevel() {
    if (level_ == std::ssize(tree_.levels())) return;
    for (const int leaf : tree_.DependentsAt(level_))
      connections_.Send(NodeAt(leaf), topic_, number_, value_);
  }

  Connections& connections_;
  const std::vector<int> nodes_;
  const plan::NodeTree tree_;
  const Connections::Topic topic_;
  const uint64_t number_;
  const Combine combine_;
  std::string value_;  // That of this node's subtree below the current level.
  std::string so_far_;
  int level_ = 0;
  int child_ = 0;
};

}  // namespace gradbus::engine
