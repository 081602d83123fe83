#pragma once

#include <algorithm>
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

#include "daemon/engine/net/ucx.h"
#include "daemon/engine/transport.h"

namespace gradbus::engine::net {

// One group's connections to its other nodes. The group has a UCX worker of its own, so that
// closing it ends every send and receive whatever the peers do, and no group's data queues behind
// another's.
//
// A broken connection is treated as a silent one, and is reported only after the timeout. A healthy
// peer that closes its group also breaks its connections, and if a node is really gone the cluster
// names it sooner. Only the event loop calls it.
class UcxConnections final : public Connections {
 public:
  // Borrows `ucx`.
  UcxConnections(Ucx& ucx, plan::Topology topology, Transport::Options options);
  UcxConnections(const UcxConnections&) = delete;
  UcxConnections& operator=(const UcxConnections&) = delete;
  ~UcxConnections() override;

  std::string address() const;
  // Returns how many sockets UCX may yet open for this group.
  uint64_t unopened_descriptors() const {
    return 2 * std::ranges::count(peers_, false, &Peer::reached);
  }
  // Connects to every node, and sends the messages that have been waiting for that.
  void Connect(const std::vector<std::string_view>& addresses);

  const plan::Topology& topology() const override { return topology_; }
  void Send(int node, Topic topic, uint64_t number, std::string_view bytes) override;
  std::optional<Message> Take(int node, Topic topic, uint64_t number) override;
  std::vector<Message> TakeAll(Topic topic, uint64_t number) override;

  // These are as in MessageLink.
  void SendPacket(int node, std::string bytes);
  std::optional<MessageLink::Received> TakePacket();

  // These send and receive bulk data, which is matched by `number`, below 2^48. They add 1 to
  // `pending`, and subtract it on success. Both it and the memory must last until then, or as long
  // as this object.
  void SendData(int node, uint64_t number, std::span<const std::byte> bytes, int& pending);
  void ReceiveData(int node, uint64_t number, std::span<std::byte> bytes, int& pending);

  // Turns on or off the pinging of peers that send nothing.
  void MonitorPeers(bool monitor);
  // Throws if a peer has not answered its ping in time.
  void CheckPeers() const;
  const std::optional<Error>& SilenceOf(int node) const { return peers_[node].silence; }

  // Becomes readable when Advance() has something to do, once that has returned false.
  int descriptor() const;
  // This does not count as a use, because the descriptor stays readable until polling has stopped.
  void OnReadable() { polling_ = true; }
  // Polls UCX if it was used within `polling_time`, and returns whether anything happened.
  bool Advance(Time now, Milliseconds polling_time);
  Time next_probe() const { return next_probe_; }

 private:
  struct Header {
    uint64_t number;
    uint32_t node;
    uint32_t topic;
  };
  struct OutgoingMessage {
    Header header;
    std::string bytes;
  };
  struct Peer {
    ucp_ep_h endpoint = nullptr;
    ucs_status_t fault = UCS_OK;
    std::vector<std::unique_ptr<OutgoingMessage>> unsent;
    uint64_t data_messages = 0;
    uint64_t packets_sent = 0;
    uint64_t packets_received = 0;
    std::map<uint64_t, std::string> early_packets;  // Those that have overtaken another.
    std::optional<Error> silence;
    bool reached = false;  // Whether anything has ever arrived.
    bool heard = false;    // Whether anything has arrived since the last probe.
    Time pinged = kNever;  // The time of the ping that it has not answered yet.
  };
  // A send or a receive that UCX has not completed yet.
  struct PendingRequest {
    int node = 0;
    int* pending = nullptr;
    std::unique_ptr<OutgoingMessage> message;
    bool incoming = false;
  };

  void Wake() { used_ = true; }
  bool Progress();
  void Probe(Time now);
  void Enqueue(int node, Topic topic, uint64_t number, std::string bytes);
  void Dispatch(int node, std::unique_ptr<OutgoingMessage> message);
  void Track(ucs_status_ptr_t request, PendingRequest entry);
  void OnDone(void* request, ucs_status_t status);
  void OnMessage(const Header& header, std::string_view bytes);
  ucp_request_param_t SendParameters();

  Ucx& ucx_;
  const plan::Topology topology_;
  const Transport::Options options_;
  const std::vector<int> others_;
  ucp_worker_h worker_ = nullptr;
  bool connected_ = false;
  std::vector<Peer> peers_;  // By node.
  std::unordered_map<void*, PendingRequest> requests_;
  std::map<std::tuple<Topic, uint64_t, int>, Message> inbox_;
  std::deque<MessageLink::Received> packets_;
  bool eventful_ = false;  // Something has arrived or completed that the executor has not seen.
  bool used_ = true;
  bool polling_ = false;
  Time last_use_;
  Time next_probe_ = kNever;
};

}  // namespace gradbus::engine::net
