#include "daemon/engine/net/ucx_connections.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace gradbus::engine::net {
namespace {

constexpr unsigned kMessageHandler = 0;
constexpr int kNumberBits = 48;
// This is far more than a correct peer can be ahead by.
constexpr size_t kMaxUnreadPerPeer = 1024;
// One data message in this many completes only when the peer has received it. Otherwise a broadcast
// could pile up whole in the memory of a slow node.
constexpr uint64_t kMessagesPerReceipt = 8;
// A peer is pinged after at most two intervals of silence, and given up within the timeout.
constexpr int kProbesPerTimeout = 20;
constexpr int kProbesUntilSilent = 16;

uint64_t TagOf(int sender, uint64_t number) {
  return (static_cast<uint64_t>(sender) << kNumberBits) | number;
}

}  // namespace

UcxConnections::UcxConnections(Ucx& ucx, plan::Topology topology, Transport::Options options)
    : ucx_(ucx),
      topology_(std::move(topology)),
      options_(std::move(options)),
      others_(topology_.Peers()),
      peers_(topology_.nodes()) {
  peers_[topology_.here].reached = true;
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SINGLE;
  ucx_.Check(ucx_.ucp_worker_create(ucx_.ContextFor(options_.interface), &params, &worker_),
             "open its ports");
  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                       UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kMessageHandler;
  handler.arg = this;
  handler.cb = [](void* self, const void* header, size_t header_bytes, void* data, size_t bytes,
                  const ucp_am_recv_param_t* received) {
    Header copy{};
    if (header_bytes == sizeof(copy) && (received->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      std::memcpy(&copy, header, sizeof(copy));
      static_cast<UcxConnections*>(self)->OnMessage(copy, {static_cast<const char*>(data), bytes});
    }
    return UCS_OK;
  };
  ucx_.ucp_worker_set_am_recv_handler(worker_, &handler);
}

UcxConnections::~UcxConnections() {
  ucp_request_param_t force{};
  force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  force.flags = UCP_EP_CLOSE_FLAG_FORCE;
  for (Peer& peer : peers_) {
    if (peer.endpoint == nullptr) continue;
    // A forced close waits for nothing that the peer does.
    ucs_status_ptr_t closing = ucx_.ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &force);
    if (!UCS_PTR_IS_PTR(closing)) continue;
    while (ucx_.ucp_request_check_status(closing) == UCS_INPROGRESS)
      ucx_.ucp_worker_progress(worker_);
    ucx_.ucp_request_free(closing);
  }
  std::vector<void*> requests;
  requests.reserve(requests_.size());
  for (const auto& [request, entry] : requests_) requests.push_back(request);
  for (void* request : requests) {
    if (requests_.contains(request)) ucx_.ucp_request_cancel(worker_, request);
  }
  ucx_.ucp_worker_destroy(worker_);
}

std::string UcxConnections::address() const {
  ucp_address_t* address = nullptr;
  size_t bytes = 0;
  ucx_.Check(ucx_.ucp_worker_get_address(worker_, &address, &bytes), "tell its address");
  std::string copy(reinterpret_cast<const char*>(address), bytes);
  ucx_.ucp_worker_release_address(worker_, address);
  return copy;
}

void UcxConnections::Connect(const std::vector<std::string_view>& addresses) {
  connected_ = true;
  for (const int node : others_) {
    Peer& peer = peers_[node];
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(addresses[node].data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {[](void* broken, ucp_ep_h, ucs_status_t fault) {
                            static_cast<Peer*>(broken)->fault = fault;
                          },
                          &peer};
    peer.fault = ucx_.ucp_ep_create(worker_, &params, &peer.endpoint);
    for (auto& message : std::exchange(peer.unsent, {})) Dispatch(node, std::move(message));
  }
  Wake();
}

void UcxConnections::Send(int node, Topic topic, uint64_t number, std::string_view bytes) {
  Enqueue(node, topic, number, std::string(bytes));
}

void UcxConnections::SendPacket(int node, std::string bytes) {
  Enqueue(node, Topic::kPacket, peers_[node].packets_sent++, std::move(bytes));
}

std::optional<MessageLink::Received> UcxConnections::TakePacket() {
  if (packets_.empty()) return std::nullopt;
  MessageLink::Received packet = std::move(packets_.front());
  packets_.pop_front();
  return packet;
}

void UcxConnections::Enqueue(int node, Topic topic, uint64_t number, std::string bytes) {
  auto message = std::make_unique<OutgoingMessage>(
      Header{number, static_cast<uint32_t>(topology_.here), static_cast<uint32_t>(topic)},
      std::move(bytes));
  if (connected_) {
    Dispatch(node, std::move(message));
  } else {
    peers_[node].unsent.push_back(std::move(message));
  }
}

ucp_request_param_t UcxConnections::SendParameters() {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  params.user_data = this;
  params.cb.send = [](void* request, ucs_status_t status, void* self) {
    static_cast<UcxConnections*>(self)->OnDone(request, status);
  };
  return params;
}

void UcxConnections::Dispatch(int node, std::unique_ptr<OutgoingMessage> message) {
  const Peer& peer = peers_[node];
  if (peer.fault != UCS_OK || peer.endpoint == nullptr) return;
  ucp_request_param_t params = SendParameters();
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_AM_SEND_FLAG_EAGER;
  ucs_status_ptr_t request =
      ucx_.ucp_am_send_nbx(peer.endpoint, kMessageHandler, &message->header, sizeof(Header),
                           message->bytes.data(), message->bytes.size(), &params);
  Track(request, {node, nullptr, std::move(message)});
}

void UcxConnections::SendData(int node, uint64_t number, std::span<const std::byte> bytes,
                              int& pending) {
  ++pending;
  Peer& peer = peers_[node];
  if (peer.fault != UCS_OK) return;
  const auto send = ++peer.data_messages % kMessagesPerReceipt == 0 ? ucx_.ucp_tag_send_sync_nbx
                                                                    : ucx_.ucp_tag_send_nbx;
  const ucp_request_param_t params = SendParameters();
  Track(send(peer.endpoint, bytes.data(), bytes.size(), TagOf(topology_.here, number), &params),
        {node, &pending, nullptr});
}

void UcxConnections::ReceiveData(int node, uint64_t number, std::span<std::byte> bytes,
                                 int& pending) {
  ++pending;
  ucp_request_param_t params = SendParameters();
  params.cb.recv = [](void* request, ucs_status_t status, const ucp_tag_recv_info_t*, void* self) {
    static_cast<UcxConnections*>(self)->OnDone(request, status);
  };
  Track(ucx_.ucp_tag_recv_nbx(worker_, bytes.data(), bytes.size(), TagOf(node, number), UINT64_MAX,
                              &params),
        {node, &pending, nullptr, /*incoming=*/true});
}

void UcxConnections::Track(ucs_status_ptr_t request, PendingRequest entry) {
  Wake();
  if (UCS_PTR_IS_PTR(request)) {
    requests_.emplace(request, std::move(entry));
    // A message that had come in several fragments is done before its request is known here.
    const ucs_status_t status = ucx_.ucp_request_check_status(request);
    if (status != UCS_INPROGRESS) OnDone(request, status);
  } else if (request != nullptr) {
    peers_[entry.node].fault = UCS_PTR_STATUS(request);
  } else if (entry.pending != nullptr) {
    --*entry.pending;
  }
}

void UcxConnections::OnDone(void* request, ucs_status_t status) {
  const auto found = requests_.extract(request);
  if (!found) return;
  ucx_.ucp_request_free(request);
  const PendingRequest& entry = found.mapped();
  if (status != UCS_OK) {
    peers_[entry.node].fault = status;
  } else if (entry.pending != nullptr) {
    --*entry.pending;
    peers_[entry.node].heard |= entry.incoming;
    eventful_ = true;
  }
}

void UcxConnections::OnMessage(const Header& header, std::string_view bytes) {
  if (header.node >= peers_.size() || std::cmp_equal(header.node, topology_.here)) return;
  const int node = static_cast<int>(header.node);
  const auto topic = static_cast<Topic>(header.topic);
  peers_[node].heard = peers_[node].reached = true;
  if (topic == Topic::kPing) {
    Send(node, Topic::kPong, 0, {});
  } else if (topic == Topic::kPacket) {
    Peer& peer = peers_[node];
    peer.early_packets.emplace(header.number, bytes);
    for (; auto next = peer.early_packets.extract(peer.packets_received); ++peer.packets_received)
      packets_.push_back({node, std::move(next.mapped())});
    eventful_ = true;
  } else if (inbox_.size() >= kMaxUnreadPerPeer * peers_.size()) {
    peers_[node].fault = UCS_ERR_EXCEEDS_LIMIT;
  } else if (topic != Topic::kPong) {
    inbox_[{topic, header.number, node}] = {std::string(bytes), Clock::now()};
    eventful_ = true;
  }
}

std::optional<UcxConnections::Message> UcxConnections::Take(int node, Topic topic,
                                                            uint64_t number) {
  const auto entry = inbox_.extract({topic, number, node});
  if (!entry) return std::nullopt;
  return std::move(entry.mapped());
}

std::vector<UcxConnections::Message> UcxConnections::TakeAll(Topic topic, uint64_t number) {
  std::vector<Message> messages;
  if (!std::ranges::all_of(others_,
                           [&](int node) { return inbox_.contains({topic, number, node}); }))
    return messages;
  messages.reserve(others_.size());
  for (const int node : others_) {
    messages.push_back(std::move(inbox_.extract({topic, number, node}).mapped()));
  }
  return messages;
}

void UcxConnections::MonitorPeers(bool monitor) {
  if (monitor == (next_probe_ != kNever)) return;
  next_probe_ =
      monitor ? Clock::now() + (Clock::duration(options_.timeout) / kProbesPerTimeout) : kNever;
  for (Peer& peer : peers_) {
    peer.heard = false;
    peer.pinged = kNever;
  }
  Wake();
}

void UcxConnections::Probe(Time now) {
  const Clock::duration interval = Clock::duration(options_.timeout) / kProbesPerTimeout;
  next_probe_ = now + interval;
  // Until the connections exist, the cluster's heartbeats cover the peers.
  if (!connected_) return;
  for (const int node : others_) {
    Peer& peer = peers_[node];
    if (std::exchange(peer.heard, false) && peer.fault == UCS_OK) {
      peer.pinged = kNever;
    } else if (peer.pinged == kNever) {
      peer.pinged = now;
      Send(node, Topic::kPing, 0, {});
    } else if (now - peer.pinged >= kProbesUntilSilent * interval && !peer.silence) {
      const RankSet ranks = topology_.RanksOn(node);
      peer.silence.emplace(
          ErrorCode::kRankLost,
          fmt::format(
              "lost {}: no data from there reaches node {}{}; check that node, the link, "
              "and that firewalls allow UCX's ports",
              topology_.Describe(ranks), topology_.names[topology_.here],
              peer.fault == UCS_OK ? "" : fmt::format(" ({})", ucx_.ucs_status_string(peer.fault))),
          RankList::Of(ranks));
      options_.wake();
    }
  }
}

void UcxConnections::CheckPeers() const {
  for (const Peer& peer : peers_) {
    if (peer.silence) throw Error(*peer.silence);
  }
}

int UcxConnections::descriptor() const {
  int fd = -1;
  ucx_.Check(ucx_.ucp_worker_get_efd(worker_, &fd), "offer a descriptor");
  return fd;
}

bool UcxConnections::Progress() {
  const bool progressed = ucx_.ucp_worker_progress(worker_) != 0 || eventful_;
  if (std::exchange(eventful_, false)) options_.wake();
  return progressed;
}

bool UcxConnections::Advance(Time now, Milliseconds polling_time) {
  if (std::exchange(used_, false)) {
    polling_ = true;
    last_use_ = now;
  }
  const bool probe_due = now >= next_probe_;
  if (!polling_ && !probe_due) return false;
  const bool progressed = Progress();
  // Busy connections are probed too, since one peer's traffic must not hide another's silence.
  if (probe_due) Probe(now);
  if (progressed) return used_ = true;
  if (now - last_use_ < polling_time) return probe_due;
  polling_ = ucx_.ucp_worker_arm(worker_) == UCS_ERR_BUSY || eventful_;
  return polling_ || probe_due;
}

}  // namespace gradbus::engine::net
