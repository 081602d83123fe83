#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "base/error.h"
#include "daemon/engine/transport.h"
#include "plan/topology.h"

namespace gradbus::queue {

// Says how a group has failed on one node.
struct GroupFailure {
  Error cause;
  // The number of operations that had succeeded there. The other nodes finish those first, so that
  // a rank that leaves after the last operation does not make it fail for anybody.
  uint64_t completed = 0;
  bool orderly = false;  // The only cause is that a rank left in good order.
};

// Connects a group to the same group on other nodes. The group and the cluster share it, so its
// connections live until every node has finished with them. Only the event loop calls it.
class RemoteLink {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;

    // Says that the group may be able to go on.
    virtual void Wake() = 0;
    // Returns this node's ranks that hold up the operation of that number.
    virtual RankSet LateRanks(uint64_t operation) const = 0;
  };

  virtual ~RemoteLink() = default;

  // Borrows the listener until Detach().
  virtual void Attach(Listener& listener) = 0;
  virtual void Detach() = 0;

  virtual const std::shared_ptr<const plan::Topology>& topology() const = 0;
  // Returns null unless this node has some of the ranks but not all.
  virtual engine::InterNodeGroup* transport() = 0;

  // Tells the other nodes that the group has failed here.
  virtual void ReportFailure(const GroupFailure& failure) = 0;
  virtual const std::optional<GroupFailure>& remote_failure() const = 0;

  // Asks the other nodes which of their ranks hold up that operation. late_ranks() is empty until
  // their answer to the latest query has come.
  virtual void QueryLateRanks(uint64_t operation) = 0;
  virtual const std::optional<RankSet>& late_ranks() const = 0;
};

}  // namespace gradbus::queue
