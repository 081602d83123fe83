#include "daemon/engine/net/link.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace gradbus::engine::net {
namespace {

constexpr unsigned kLetterHandler = 0;
constexpr int kNumberBits = 48;
// Far more than a peer can be ahead by.
constexpr size_t kMaxNotesOfAPeer = 1024;
// One in so many is done only once the peer has asked for it. Otherwise a broadcast could pile up
// whole in the memory of a slow node.
constexpr uint64_t kMessagesPerReceipt = 8;
// A peer is asked after at most two intervals of silence, and given up within the timeout.
constexpr int kProbesPerTimeout = 20;
constexpr int kProbesUntilSilent = 16;

uint64_t TagOf(int sender, uint64_t number) {
  return (static_cast<uint64_t>(sender) << kNumberBits) | number;
}

}  // namespace

Link::Link(Ucx& ucx, plan::Layout layout, const plan::Path& path)
    : ucx_(ucx),
      layout_(std::move(layout)),
      timeout_(path.timeout),
      others_(layout_.Peers()),
      peers_(layout_.nodes()) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SINGLE;
  ucx_.Check(ucx_.ucp_worker_create(ucx_.ContextFor(path.interface), &params, &worker_),
             "open its ports");
  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                       UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kLetterHandler;
  handler.arg = this;
  handler.cb = [](void* link, const void* header, size_t header_bytes, void* data, size_t bytes,
                  const ucp_am_recv_param_t* received) {
    Header copy{};
    if (header_bytes == sizeof(copy) && (received->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      std::memcpy(&copy, header, sizeof(copy));
      static_cast<Link*>(link)->OnLetter(copy, {static_cast<const char*>(data), bytes});
    }
    return UCS_OK;
  };
  ucx_.ucp_worker_set_am_recv_handler(worker_, &handler);
}

Link::~Link() {
  on_use = on_event = [] {};
  on_question = nullptr;
  ucp_request_param_t force{};
  force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  force.flags = UCP_EP_CLOSE_FLAG_FORCE;
  for (Peer& peer : peers_) {
    if (peer.endpoint == nullptr) continue;
    // A forced close waits for nothing that the peer does.
    ucs_status_ptr_t closing = ucx_.ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &force);
    if (!UCS_PTR_IS_PTR(closing)) continue;
    while (ucx_.ucp_request_check_status(closing) == UCS_INPROGRESS) Progress();
    ucx_.ucp_request_free(closing);
  }
  std::vector<void*> requests;
  requests.reserve(transfers_.size());
  for (const auto& [request, transfer] : transfers_) requests.push_back(request);
  for (void* request : requests) {
    if (transfers_.contains(request)) ucx_.ucp_request_cancel(worker_, request);
  }
  ucx_.ucp_worker_destroy(worker_);
}

std::string Link::address() const {
  ucp_address_t* address = nullptr;
  size_t bytes = 0;
  ucx_.Check(ucx_.ucp_worker_get_address(worker_, &address, &bytes), "tell its address");
  std::string copy(reinterpret_cast<const char*>(address), bytes);
  ucx_.ucp_worker_release_address(worker_, address);
  return copy;
}

void Link::Connect(const std::vector<std::string_view>& addresses) {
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
    for (auto& letter : std::exchange(peer.unsent, {})) Dispatch(node, std::move(letter));
  }
  on_use();
}

void Link::Send(int node, Topic topic, uint64_t number, std::string_view bytes) {
  auto letter = std::make_unique<Letter>(
      Header{number, static_cast<uint32_t>(layout_.here), static_cast<uint32_t>(topic)},
      std::string(bytes));
  if (connected_) {
    Dispatch(node, std::move(letter));
  } else {
    peers_[node].unsent.push_back(std::move(letter));
  }
}

ucp_request_param_t Link::SendParameters() {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  params.user_data = this;
  params.cb.send = [](void* request, ucs_status_t status, void* link) {
    static_cast<Link*>(link)->OnDone(request, status);
  };
  return params;
}

void Link::Dispatch(int node, std::unique_ptr<Letter> letter) {
  const Peer& peer = peers_[node];
  if (peer.fault != UCS_OK || peer.endpoint == nullptr) return;
  ucp_request_param_t params = SendParameters();
  params.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_AM_SEND_FLAG_EAGER;
  ucs_status_ptr_t request =
      ucx_.ucp_am_send_nbx(peer.endpoint, kLetterHandler, &letter->header, sizeof(Header),
                           letter->bytes.data(), letter->bytes.size(), &params);
  Track(request, {node, nullptr, std::move(letter)});
}

void Link::Transmit(int node, uint64_t number, std::span<const std::byte> bytes, int& pending) {
  ++pending;
  Peer& peer = peers_[node];
  if (peer.fault != UCS_OK) return;
  const auto send = ++peer.transmissions % kMessagesPerReceipt == 0 ? ucx_.ucp_tag_send_sync_nbx
                                                                    : ucx_.ucp_tag_send_nbx;
  const ucp_request_param_t params = SendParameters();
  Track(send(peer.endpoint, bytes.data(), bytes.size(), TagOf(layout_.here, number), &params),
        {node, &pending, nullptr});
}

void Link::Receive(int node, uint64_t number, std::span<std::byte> bytes, int& pending) {
  ++pending;
  ucp_request_param_t params = SendParameters();
  params.cb.recv = [](void* request, ucs_status_t status, const ucp_tag_recv_info_t*, void* link) {
    static_cast<Link*>(link)->OnDone(request, status);
  };
  Track(ucx_.ucp_tag_recv_nbx(worker_, bytes.data(), bytes.size(), TagOf(node, number), UINT64_MAX,
                              &params),
        {node, &pending, nullptr, /*incoming=*/true});
}

void Link::Track(ucs_status_ptr_t request, Transfer transfer) {
  on_use();
  if (UCS_PTR_IS_PTR(request)) {
    transfers_.emplace(request, std::move(transfer));
    // A message that had come in several fragments is done before its request is known here.
    const ucs_status_t status = ucx_.ucp_request_check_status(request);
    if (status != UCS_INPROGRESS) OnDone(request, status);
  } else if (request != nullptr) {
    peers_[transfer.node].fault = UCS_PTR_STATUS(request);
  } else if (transfer.pending != nullptr) {
    --*transfer.pending;
  }
}

void Link::OnDone(void* request, ucs_status_t status) {
  const auto entry = transfers_.extract(request);
  if (!entry) return;
  ucx_.ucp_request_free(request);
  const Transfer& transfer = entry.mapped();
  if (status != UCS_OK) {
    peers_[transfer.node].fault = status;
  } else if (transfer.pending != nullptr) {
    --*transfer.pending;
    peers_[transfer.node].heard |= transfer.incoming;
    eventful_ = true;
  }
}

void Link::OnLetter(const Header& header, std::string_view bytes) {
  if (header.node >= peers_.size() || std::cmp_equal(header.node, layout_.here)) return;
  const int node = static_cast<int>(header.node);
  const auto topic = static_cast<Topic>(header.topic);
  peers_[node].heard = true;
  if (topic == Topic::kPing) {
    Send(node, Topic::kPong, 0, {});
  } else if (topic == Topic::kQuestion) {
    if (on_question) Send(node, Topic::kAnswer, header.number, on_question(bytes));
  } else if (notes_.size() >= kMaxNotesOfAPeer * peers_.size()) {
    peers_[node].fault = UCS_ERR_EXCEEDS_LIMIT;
  } else if (topic != Topic::kPong) {
    notes_[{topic, header.number, node}] = {std::string(bytes), Clock::now()};
    eventful_ = true;
  }
}

bool Link::Has(int node, Topic topic, uint64_t number) const {
  return notes_.contains({topic, number, node});
}

std::optional<Link::Note> Link::Take(int node, Topic topic, uint64_t number) {
  const auto entry = notes_.extract({topic, number, node});
  if (!entry) return std::nullopt;
  return std::move(entry.mapped());
}

std::vector<Link::Note> Link::TakeAll(Topic topic, uint64_t number) {
  std::vector<Note> notes;
  if (!std::ranges::all_of(others_, [&](int node) { return Has(node, topic, number); }))
    return notes;
  notes.reserve(others_.size());
  for (const int node : others_) {
    notes.push_back(std::move(notes_.extract({topic, number, node}).mapped()));
  }
  return notes;
}

void Link::Watch(bool watching) {
  if (watching == (next_probe_ != kNever)) return;
  next_probe_ = watching ? Clock::now() + (Clock::duration(timeout_) / kProbesPerTimeout) : kNever;
  for (Peer& peer : peers_) {
    peer.heard = false;
    peer.asked = kNever;
  }
  on_use();
}

void Link::Probe(Time now) {
  const Clock::duration interval = Clock::duration(timeout_) / kProbesPerTimeout;
  next_probe_ = now + interval;
  // Until then the cluster watches over the peers.
  if (!connected_) return;
  for (const int node : others_) {
    Peer& peer = peers_[node];
    if (std::exchange(peer.heard, false) && peer.fault == UCS_OK) {
      peer.asked = kNever;
    } else if (peer.asked == kNever) {
      peer.asked = now;
      Send(node, Topic::kPing, 0, {});
    } else if (now - peer.asked >= kProbesUntilSilent * interval && !silence_) {
      const RankSet ranks = layout_.RanksOn(node);
      silence_.emplace(
          ErrorCode::kRankLost,
          fmt::format(
              "lost {}: no data from there reaches node {}{}; check that node, the link, "
              "and that firewalls allow UCX's ports",
              layout_.Describe(ranks), layout_.names[layout_.here],
              peer.fault == UCS_OK ? "" : fmt::format(" ({})", ucx_.ucs_status_string(peer.fault))),
          RankList::Of(ranks));
      on_event();
    }
  }
}

void Link::CheckPeers() const {
  if (silence_) throw Error(*silence_);
}

int Link::descriptor() const {
  int fd = -1;
  ucx_.Check(ucx_.ucp_worker_get_efd(worker_, &fd), "offer a descriptor");
  return fd;
}

bool Link::Progress() {
  const bool progressed = ucx_.ucp_worker_progress(worker_) != 0 || eventful_;
  if (std::exchange(eventful_, false)) on_event();
  return progressed;
}

bool Link::Arm() { return ucx_.ucp_worker_arm(worker_) != UCS_ERR_BUSY && !eventful_; }

}  // namespace gradbus::engine::net
