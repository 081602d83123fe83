#include "daemon/engine/net/group_connections.h"

#include <algorithm>
#include <utility>

#include "daemon/engine/wire_format.h"

namespace gradbus::engine::net {
namespace {

// These are far more than a correct peer can be ahead by, or would send.
constexpr size_t kMaxUnreadPerPeer = 1024;
constexpr size_t kMaxFrameBytes = size_t{1} << 31;
// One data message in this many asks for a receipt, and completes only when the one before has
// come. Otherwise a broadcast could pile up whole in the memory of a slow node.
constexpr uint64_t kMessagesPerReceipt = 8;
// A peer is pinged after at most two intervals of silence, and given up within the timeout.
constexpr int kProbesPerTimeout = 20;
constexpr int kProbesUntilSilent = 16;

}  // namespace

GroupConnections::GroupConnections(const Transport::Options& options, uint32_t step_bytes,
                                   std::unique_ptr<Endpoints> endpoints,
                                   std::unique_ptr<UcxEndpoints> ucx)
    : topology_(options.topology),
      tree_(topology_->nodes(), topology_->here),
      probe_interval_(Clock::duration(options.timeout) / kProbesPerTimeout),
      wake_(options.wake),
      step_bytes_(step_bytes),
      endpoints_(std::move(endpoints)),
      ucx_(std::move(ucx)) {
  endpoints_->Listen(*this);
  if (ucx_) {
    ucx_->Listen({[this](int node, bool received) {
                    PeerOf(node).heard |= received;
                    wake_();
                  },
                  [this](int node, const std::string& cause) { PeerOf(node).fault = cause; }});
  }
  for (const int node : tree_.Neighbours()) Contact(node);
}

GroupConnections::Peer& GroupConnections::PeerOf(int node) {
  const auto [entry, added] = peers_.try_emplace(node);
  if (added) {
    contacts_.push_back(node);
    SendOwned(node, Topic::kSettings, 0, Pack(step_bytes_) + (ucx_ ? ucx_->address() : ""));
  }
  return entry->second;
}

void GroupConnections::SendOwned(int node, Topic topic, uint64_t number, std::string bytes) {
  const FrameHeader header = {number, static_cast<uint32_t>(bytes.size()), topic};
  endpoints_->Send(node, {header, std::move(bytes)});
}

void GroupConnections::Send(int node, Topic topic, uint64_t number, std::string_view bytes) {
  Contact(node);
  SendOwned(node, topic, number, std::string(bytes));
}

void GroupConnections::SendPacket(int node, std::string bytes) {
  Contact(node);
  SendOwned(node, Topic::kPacket, 0, std::move(bytes));
}

std::optional<Connections::Message> GroupConnections::Take(int node, Topic topic, uint64_t number) {
  const auto entry = inbox_.extract({topic, number, node});
  if (!entry) return std::nullopt;
  return std::move(entry.mapped());
}

std::optional<MessageLink::Received> GroupConnections::TakePacket() {
  if (packets_.empty()) return std::nullopt;
  MessageLink::Received packet = std::move(packets_.front());
  packets_.pop_front();
  return packet;
}

void GroupConnections::SendData(int node, uint64_t number, std::span<const std::byte> bytes,
                                int& pending) {
  Peer& peer = PeerOf(node);
  const bool wants_receipt = ++peer.data_messages % kMessagesPerReceipt == 0;
  if (uses_ucx_) return ucx_->Send(node, number, bytes, pending, wants_receipt);
  if (bytes.size() > kMaxFrameBytes) {
    Throw(ErrorCode::kResourceExhausted,
          "a step would send {} bytes to one node; lower gradbusd's --chunk-size", bytes.size());
  }
  if (wants_receipt && peer.owed_receipts++ != 0) peer.awaiting_receipts.push_back(&++pending);
  const FrameHeader header = {number, static_cast<uint32_t>(bytes.size()), Topic::kData,
                              static_cast<uint8_t>(wants_receipt)};
  endpoints_->Send(node, {header, {}, bytes, &++pending});
}

void GroupConnections::ReceiveData(int node, uint64_t number, std::span<std::byte> bytes,
                                   int& pending) {
  Peer& peer = PeerOf(node);
  if (uses_ucx_) return ucx_->Receive(node, number, bytes, pending);
  const auto early = peer.early.extract(number);
  if (!early) {
    peer.posted[number] = {bytes, &++pending};
    return;
  }
  if (early.mapped().bytes.size() > bytes.size()) ThrowBadMessage();
  std::ranges::copy(std::as_bytes(std::span(early.mapped().bytes)), bytes.begin());
  if (early.mapped().wants_receipt) SendOwned(node, Topic::kReceipt, number, {});
}

std::span<std::byte> GroupConnections::OnHeader(int node, const FrameHeader& header) {
  Peer& peer = PeerOf(node);
  peer.heard = true;
  peer.header = header;
  peer.filling = nullptr;
  if (header.bytes > kMaxFrameBytes || peer.early.size() >= kMaxUnreadPerPeer ||
      inbox_.size() >= kMaxUnreadPerPeer * peers_.size()) {
    ThrowBadMessage();
  }
  if (header.topic == Topic::kData) {
    if (const auto posted = peer.posted.extract(header.number)) {
      if (header.bytes > posted.mapped().room.size()) ThrowBadMessage();
      peer.filling = posted.mapped().pending;
      return posted.mapped().room.first(header.bytes);
    }
  }
  peer.payload.resize(header.bytes);
  return std::as_writable_bytes(std::span(peer.payload));
}

void GroupConnections::OnPayload(int node) {
  Peer& peer = peers_.at(node);
  const FrameHeader& header = peer.header;
  switch (header.topic) {
    case Topic::kPing:
      return SendOwned(node, Topic::kPong, 0, {});
    case Topic::kPong:
      return;
    case Topic::kSettings:
      OnSettings(node, peer.payload);
      break;
    case Topic::kData:
      OnData(node, peer);
      break;
    case Topic::kReceipt:
      if (peer.owed_receipts-- == 0) ThrowBadMessage();
      if (peer.awaiting_receipts.empty()) return;
      --*peer.awaiting_receipts.front();
      peer.awaiting_receipts.pop_front();
      break;
    case Topic::kPacket:
      packets_.push_back({node, std::exchange(peer.payload, {})});
      break;
    default:
      inbox_[{header.topic, header.number, node}] = {std::exchange(peer.payload, {}), Now()};
  }
  wake_();
}

void GroupConnections::OnData(int node, Peer& peer) {
  const FrameHeader& header = peer.header;
  if (peer.filling != nullptr) {
    --*peer.filling;
    if (header.wants_receipt != 0) SendOwned(node, Topic::kReceipt, header.number, {});
    return;
  }
  peer.early[header.number] = {std::exchange(peer.payload, {}), header.wants_receipt != 0};
  // Its receive may have been posted while it was arriving.
  if (const auto posted = peer.posted.extract(header.number)) {
    ReceiveData(node, header.number, posted.mapped().room, *posted.mapped().pending);
    --*posted.mapped().pending;
  }
}

void GroupConnections::OnSettings(int node, std::string_view bytes) {
  uint32_t step_bytes = 0;
  Unpack(bytes, step_bytes);
  if (ucx_ && !bytes.empty()) ucx_->SetAddress(node, bytes);
  if (step_bytes == step_bytes_) return;
  const plan::Topology& nodes = topology();
  Lose(peers_.at(node),
       {ErrorCode::kMismatch,
        fmt::format("nodes disagree on the chunk size: {} has {} bytes but {} has {}; start every "
                    "gradbusd with the same --chunk-size",
                    nodes.names[nodes.here], step_bytes_, nodes.names[node], step_bytes),
        RankList::Of(nodes.RanksOn(nodes.here) | nodes.RanksOn(node))});
}

void GroupConnections::OnBroken(int node, const std::string& cause) {
  Peer& peer = PeerOf(node);
  peer.fault = cause;
  peer.hung_up = true;
  wake_();
}

void GroupConnections::Lose(Peer& peer, const Error& error) {
  peer.loss = error;
  if (!failure_) failure_ = error;
  wake_();
}

const Error* GroupConnections::LossOf(int node) const {
  const std::optional<Error>& loss = peers_.at(node).loss;
  return loss ? &*loss : nullptr;
}

void GroupConnections::MonitorPeers(bool monitor) {
  if (monitor == (next_probe_ != kNever)) return;
  next_probe_ = monitor ? Now() + probe_interval_ : kNever;
  for (auto& [node, peer] : peers_) {
    peer.heard = false;
    peer.pinged = kNever;
  }
}

void GroupConnections::Probe(Time now) {
  next_probe_ = now + probe_interval_;
  for (const int node : contacts_) {
    Peer& peer = peers_.at(node);
    if (std::exchange(peer.heard, false) && peer.fault.empty()) {
      peer.pinged = kNever;
    } else if (peer.pinged == kNever) {
      peer.pinged = now;
      SendOwned(node, Topic::kPing, 0, {});
    } else if (now - peer.pinged >= kProbesUntilSilent * probe_interval_ && !peer.loss) {
      const RankSet ranks = topology_->RanksOn(node);
      Lose(peer, {ErrorCode::kRankLost,
                  fmt::format("lost {}: no data from there reaches node {}{}; check that node, the "
                              "link, and that firewalls allow the daemons' peer ports",
                              topology_->Describe(ranks), topology_->names[topology_->here],
                              peer.fault.empty() ? "" : fmt::format(" ({})", peer.fault)),
                  RankList::Of(ranks)});
    }
  }
}

}  // namespace gradbus::engine::net
