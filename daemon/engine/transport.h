// The interfaces through which a group's work reaches other nodes. Only the event loop calls them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/net_address.h"
#include "daemon/engine/engine.h"
#include "plan/topology.h"

namespace gradbus::engine {

class Connections;

// Carries the packets of a group's point-to-point messages between its nodes, in order.
class MessageLink {
 public:
  struct Received {
    int node = 0;
    std::string bytes;
  };

  virtual ~MessageLink() = default;

  virtual const plan::Topology& topology() const = 0;
  // Returns the nodes to which this one is connected, or is connecting. The list only grows.
  virtual const std::vector<int>& contacts() const = 0;
  // Adds a node to the contacts, and this one to that node's.
  virtual void Contact(int node) = 0;
  virtual void SendPacket(int node, std::string bytes) = 0;
  virtual std::optional<Received> TakePacket() = 0;
  // Turns on or off the pinging of silent contacts, which LossOf() needs.
  virtual void MonitorForMessages(bool monitor) = 0;
  // Returns why a contact cannot be reached, or null.
  virtual const Error* LossOf(int node) const = 0;
  // Whether a contact has closed its end. All the packets that it had sent can then be taken.
  virtual bool HasHungUp(int node) const = 0;
  // See InterNodeEngine.
  virtual std::unique_ptr<GroupExecutor> CreateGpuExecutor(Connections& connections) = 0;
};

// One group's share of the inter-node engine.
class InterNodeGroup {
 public:
  // One operation agrees while the one before it moves its data.
  static constexpr size_t kExecutors = 2;

  virtual ~InterNodeGroup() = default;

  // The group's operations take the executors in turn. One may run once the one before has written
  // all its steps.
  virtual GroupExecutor& executor(size_t index) = 0;
  // Returns the link for the group's messages, which lives as long as this, or null.
  virtual MessageLink* message_link() { return nullptr; }
};

// Carries data between nodes. The cluster opens it for each group that spans them.
class Transport {
 public:
  struct Options {
    std::shared_ptr<const plan::Topology> topology;
    std::vector<NetAddress> addresses;  // Each node's peer port.
    std::string group_id;               // Random, and the same on all nodes.
    std::string secret;                 // The job's. Both ends of a connection must prove it.
    Milliseconds timeout{};             // How long a node may stay silent before it counts as lost.
    std::function<void()> wake;         // Is called when an executor may be able to go on.
  };
  static constexpr size_t kGroupIdBytes = 16;

  virtual ~Transport() = default;

  // Throws if the network cannot be used. The result must not outlive the transport.
  virtual std::unique_ptr<InterNodeGroup> Open(Options options) = 0;
};

// Carries short messages between the nodes of one group. The receiver asks for a message by its
// sender, its topic and its number.
class Connections {
 public:
  enum class Topic : uint8_t {
    kSettings,
    kPing,
    kPong,
    kData,
    kReceipt,
    kPacket,
    kHandshake,
    kMismatch,
    kStats,
    kGpus,
    kLaunchOrder,
    kNcclId,
    kOverflow,
  };
  struct Message {
    std::string bytes;
    Time received;
  };

  virtual ~Connections() = default;

  virtual const plan::Topology& topology() const = 0;
  virtual void Send(int node, Topic topic, uint64_t number, std::string_view bytes) = 0;
  virtual std::optional<Message> Take(int node, Topic topic, uint64_t number) = 0;
};

// An engine that moves data between nodes by itself, as the CUDA engine does with NCCL.
class InterNodeEngine {
 public:
  virtual ~InterNodeEngine() = default;

  // The executor borrows `connections`.
  virtual std::unique_ptr<GroupExecutor> CreateExecutor(Connections& connections) = 0;
  // Returns a number below 2^15 for each of this node's ranks, which says which GPU it uses and
  // with which that has peer access. A GPU's own number will do for a rank that is alone on its
  // node.
  virtual std::vector<int> LocateGpus(const Work& work) const = 0;
};

}  // namespace gradbus::engine
