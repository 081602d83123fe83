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
  virtual void SendPacket(int node, std::string bytes) = 0;
  virtual std::optional<Received> TakePacket() = 0;
  // Turns on or off the pinging of silent nodes, which LossOf() needs.
  virtual void MonitorForMessages(bool monitor) = 0;
  // Returns why that node cannot be reached, or null.
  virtual const Error* LossOf(int node) const = 0;
  // See InterNodeEngine.
  virtual std::unique_ptr<GroupExecutor> CreateGpuExecutor(Connections& connections) = 0;
};

// The executor of a group that spans nodes. Operations wait until it is connected.
class InterNodeExecutor : public GroupExecutor {
 public:
  // Returns the opaque address at which the group's other nodes reach this one.
  virtual std::string TransportAddress() const = 0;
  // Takes the transport address of every node.
  virtual void Connect(const std::vector<std::string>& addresses) = 0;
  // Returns the link for the group's messages, which lives as long as this, or null.
  virtual MessageLink* message_link() { return nullptr; }
};

// Carries data between nodes. The cluster opens an executor on it for each group that spans them.
class Transport {
 public:
  struct Options {
    std::string interface;
    Milliseconds timeout{};      // How long a node may stay silent before it counts as lost.
    std::function<void()> wake;  // Is called when the executor may be able to go on.
  };

  virtual ~Transport() = default;

  // Throws if the network cannot be used. The executor must not outlive the transport.
  virtual std::unique_ptr<InterNodeExecutor> Open(const plan::Topology& topology,
                                                  Options options) = 0;
};

// Carries short messages between the nodes of one group. The receiver asks for a message by its
// sender, its topic and its number.
class Connections {
 public:
  enum class Topic : uint8_t {
    kPing,
    kPong,
    kHandshake,
    kMismatch,
    kStats,
    kLaunchOrder,
    kNcclId,
    kOverflow,
    kPacket
  };
  struct Message {
    std::string bytes;
    Time received;
  };

  virtual ~Connections() = default;

  virtual const plan::Topology& topology() const = 0;
  virtual void Send(int node, Topic topic, uint64_t number, std::string_view bytes) = 0;
  virtual std::optional<Message> Take(int node, Topic topic, uint64_t number) = 0;
  // Returns one message of each other node, in their order, or none until all have arrived.
  virtual std::vector<Message> TakeAll(Topic topic, uint64_t number) = 0;

  void SendAll(Topic topic, uint64_t number, std::string_view bytes) {
    for (const int node : topology().Peers()) Send(node, topic, number, bytes);
  }
};

// An engine that moves data between nodes by itself, as the CUDA engine does with NCCL.
class InterNodeEngine {
 public:
  virtual ~InterNodeEngine() = default;

  // The executor borrows `connections`. Its work has a request for each rank of other nodes too,
  // which names only that rank's GPU.
  virtual std::unique_ptr<GroupExecutor> CreateExecutor(Connections& connections) = 0;
};

}  // namespace gradbus::engine
