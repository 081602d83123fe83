#include "daemon/engine/net/ucx_endpoints.h"

#include <utility>

#include "daemon/auth/handshake.h"
#include "daemon/engine/wire_format.h"

namespace gradbus::engine::net {
namespace {

uint64_t TagOf(int sender, uint64_t number, uint64_t mask) {
  constexpr int kNumberBits = 48;
  return ((static_cast<uint64_t>(sender) << kNumberBits) | number) ^ mask;
}

}  // namespace

UcxEndpoints::UcxEndpoints(Ucx& ucx, int here)
    : ucx_(ucx), here_(here), mask_(UnpackAs<uint64_t>(auth::RandomBytes(sizeof(uint64_t)))) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SINGLE;
  ucx_.Check(ucx_.ucp_worker_create(ucx_.context(), &params, &worker_), "open its ports");
  ucp_address_t* address = nullptr;
  size_t bytes = 0;
  const ucs_status_t status = ucx_.ucp_worker_get_address(worker_, &address, &bytes);
  if (status != UCS_OK) ucx_.ucp_worker_destroy(worker_);
  ucx_.Check(status, "tell its address");
  address_ = Pack(mask_).append(reinterpret_cast<const char*>(address), bytes);
  ucx_.ucp_worker_release_address(worker_, address);
}

UcxEndpoints::~UcxEndpoints() {
  listener_ = {[](int, bool) {}, [](int, const std::string&) {}};
  ucp_request_param_t force{};
  force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  force.flags = UCP_EP_CLOSE_FLAG_FORCE;
  for (auto& [node, peer] : peers_) {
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

void UcxEndpoints::SetAddress(int node, std::string_view address) {
  Peer& peer = peers_[node];
  Unpack(address, peer.mask);
  peer.owner = this;
  peer.node = node;
  peer.address = address;
  Flush(peer);
}

void UcxEndpoints::Send(int node, uint64_t number, std::span<const std::byte> bytes, int& pending,
                        bool wants_receipt) {
  ++pending;
  peers_[node].unsent.push_back({number, bytes, &pending, wants_receipt});
  Flush(peers_[node]);
}

void UcxEndpoints::Flush(Peer& peer) {
  if (peer.address.empty() || peer.unsent.empty() || peer.faulty) return;
  if (peer.endpoint == nullptr) {
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(peer.address.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {[](void* broken, ucp_ep_h, ucs_status_t fault) {
                            const auto* of = static_cast<Peer*>(broken);
                            of->owner->OnFault(of->node, fault);
                          },
                          &peer};
    const ucs_status_t status = ucx_.ucp_ep_create(worker_, &params, &peer.endpoint);
    if (status != UCS_OK) return OnFault(peer.node, status);
  }
  const ucp_request_param_t params = Parameters();
  for (const Unsent& each : std::exchange(peer.unsent, {})) {
    const auto send = each.wants_receipt ? ucx_.ucp_tag_send_sync_nbx : ucx_.ucp_tag_send_nbx;
    Track(send(peer.endpoint, each.bytes.data(), each.bytes.size(),
               TagOf(here_, each.number, peer.mask), &params),
          {peer.node, each.pending});
  }
}

void UcxEndpoints::Receive(int node, uint64_t number, std::span<std::byte> bytes, int& pending) {
  ++pending;
  // The destructor's callbacks must not add to the map that it walks.
  peers_.try_emplace(node);
  ucp_request_param_t params = Parameters();
  params.cb.recv = [](void* request, ucs_status_t status, const ucp_tag_recv_info_t*, void* self) {
    static_cast<UcxEndpoints*>(self)->OnDone(request, status);
  };
  Track(ucx_.ucp_tag_recv_nbx(worker_, bytes.data(), bytes.size(), TagOf(node, number, mask_),
                              UINT64_MAX, &params),
        {node, &pending, /*incoming=*/true});
}

ucp_request_param_t UcxEndpoints::Parameters() {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  params.user_data = this;
  params.cb.send = [](void* request, ucs_status_t status, void* self) {
    static_cast<UcxEndpoints*>(self)->OnDone(request, status);
  };
  return params;
}

void UcxEndpoints::Track(ucs_status_ptr_t request, PendingRequest entry) {
  used_ = true;
  if (UCS_PTR_IS_PTR(request)) {
    requests_.emplace(request, entry);
    // A message that had come in several fragments is done before its request is known here.
    const ucs_status_t status = ucx_.ucp_request_check_status(request);
    if (status != UCS_INPROGRESS) OnDone(request, status);
  } else if (request != nullptr) {
    OnFault(entry.node, UCS_PTR_STATUS(request));
  } else {
    --*entry.pending;
    listener_.on_done(entry.node, entry.incoming);
  }
}

void UcxEndpoints::OnDone(void* request, ucs_status_t status) {
  const auto found = requests_.extract(request);
  if (!found) return;
  ucx_.ucp_request_free(request);
  const PendingRequest& entry = found.mapped();
  if (status != UCS_OK) return OnFault(entry.node, status);
  --*entry.pending;
  listener_.on_done(entry.node, entry.incoming);
}

void UcxEndpoints::OnFault(int node, ucs_status_t status) {
  peers_.at(node).faulty = true;
  listener_.on_fault(node, fmt::format("UCX: {}; with host-transport tcp, gradbusd does without it",
                                       ucx_.ucs_status_string(status)));
}

int UcxEndpoints::descriptor() const {
  int fd = -1;
  ucx_.Check(ucx_.ucp_worker_get_efd(worker_, &fd), "offer a descriptor");
  return fd;
}

bool UcxEndpoints::Advance(Time now, Milliseconds polling_time) {
  if (std::exchange(used_, false)) {
    polling_ = true;
    last_use_ = now;
  }
  if (!polling_) return false;
  if (ucx_.ucp_worker_progress(worker_) != 0) return used_ = true;
  if (now - last_use_ < polling_time) return false;
  return polling_ = ucx_.ucp_worker_arm(worker_) == UCS_ERR_BUSY;
}

}  // namespace gradbus::engine::net
