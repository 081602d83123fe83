#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "daemon/engine/net/endpoints.h"
#include "daemon/engine/net/ucx_endpoints.h"
#include "plan/node_tree.h"

namespace gradbus::engine::net {

// One group's connections to its other nodes: short messages, packets, bulk data and pings. It is
// in contact with its neighbours in the group's NodeTree, and with any node that an operation or a
// message has needed. No group's data queues behind another's.
//
// A broken connection is treated as a silent one, and is reported only after the timeout. A healthy
// peer that closes its group also breaks its connections, and if a node is really gone the cluster
// names it sooner. Only the event loop calls it.
// NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces.
class GroupConnections final : public Connections, Endpoints::Listener {
 public:
  // `ucx` may be null.
  GroupConnections(const Transport::Options& options, uint32_t step_bytes,
                   std::unique_ptr<Endpoints> endpoints, std::unique_ptr<UcxEndpoints> ucx);

  Time Now() const { return endpoints_->Now(); }
  const plan::NodeTree& tree() const { return tree_; }
  const plan::Topology& topology() const override { return *topology_; }
  void Send(int node, Topic topic, uint64_t number, std::string_view bytes) override;
  std::optional<Message> Take(int node, Topic topic, uint64_t number) override;

  // These are as in MessageLink.
  const std::vector<int>& contacts() const { return contacts_; }
  void Contact(int node) { PeerOf(node); }
  void SendPacket(int node, std::string bytes);
  std::optional<MessageLink::Received> TakePacket();
  const Error* LossOf(int node) const;
  bool HasHungUp(int node) const { return peers_.at(node).hung_up; }

  // These send and receive bulk data, which is matched by `number`, below 2^48. They add to
  // `pending`, and subtract as much on success. Both it and the memory must last until then, or as
  // long as this object.
  void SendData(int node, uint64_t number, std::span<const std::byte> bytes, int& pending);
  void ReceiveData(int node, uint64_t number, std::span<std::byte> bytes, int& pending);
  bool has_ucx() const { return ucx_ != nullptr; }
  // Says how bulk data travels. All nodes must say the same.
  void UseUcx(bool use) { uses_ucx_ = use && has_ucx(); }

  // Turns on or off the pinging of contacts that send nothing.
  void MonitorPeers(bool monitor);
  // Throws if a contact has not answered its ping in time, or has other settings.
  void CheckPeers() const {
    if (failure_) throw Error(*failure_);
  }
  // Call it at next_probe().
  void Probe(Time now);
  Time next_probe() const { return next_probe_; }

 private:
  struct PostedReceive {
    std::span<std::byte> room;
    int* pending = nullptr;
  };
  struct EarlyData {
    std::string bytes;
    bool wants_receipt = false;
  };
  struct Peer {
    FrameHeader header;      // Of the frame that is arriving.
    std::string payload;     // It holds that frame, unless its receive was posted in time.
    int* filling = nullptr;  // That receive's `pending`.
    std::map<uint64_t, PostedReceive> posted;
    std::map<uint64_t, EarlyData> early;
    int owed_receipts = 0;
    std::deque<int*> awaiting_receipts;  // The `pending` of each send that waits for one.
    uint64_t data_messages = 0;
    std::string fault;
    std::optional<Error> loss;
    bool hung_up = false;
    bool heard = false;    // Whether anything has arrived since the last probe.
    Time pinged = kNever;  // The time of the ping that it has not answered yet.
  };

  std::span<std::byte> OnHeader(int node, const FrameHeader& header) override;
  void OnPayload(int node) override;
  void OnSent() override { wake_(); }
  void OnBroken(int node, const std::string& cause) override;

  // Makes the node a contact if it is none.
  Peer& PeerOf(int node);
  void SendOwned(int node, Topic topic, uint64_t number, std::string bytes);
  void OnSettings(int node, std::string_view bytes);
  void OnData(int node, Peer& peer);
  void Lose(Peer& peer, const Error& error);

  const std::shared_ptr<const plan::Topology> topology_;
  const plan::NodeTree tree_;
  const Clock::duration probe_interval_;
  const std::function<void()> wake_;
  const uint32_t step_bytes_;
  std::unordered_map<int, Peer> peers_;
  std::vector<int> contacts_;
  std::map<std::tuple<Topic, uint64_t, int>, Message> inbox_;
  std::deque<MessageLink::Received> packets_;
  std::optional<Error> failure_;
  Time next_probe_ = kNever;
  bool uses_ucx_ = false;
  // These come last, since they write to the above until they are destroyed.
  const std::unique_ptr<Endpoints> endpoints_;
  const std::unique_ptr<UcxEndpoints> ucx_;
};

}  // namespace gradbus::engine::net
