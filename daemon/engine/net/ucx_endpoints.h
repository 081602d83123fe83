#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/clock.h"
#include "daemon/engine/net/ucx.h"

namespace gradbus::engine::net {

// Carries one group's bulk data over UCX, and so over RDMA. The nodes learn each other's addresses
// on their TCP connections, after the proofs. The group has a UCX worker of its own, so that
// closing it ends every send and receive whatever the peers do. Only the event loop calls it.
class UcxEndpoints {
 public:
  struct Listener {
    std::function<void(int node, bool received)> on_done;
    std::function<void(int node, const std::string& cause)> on_fault;
  };

  // Borrows `ucx`. Throws if UCX cannot be used.
  UcxEndpoints(Ucx& ucx, int here);
  UcxEndpoints(const UcxEndpoints&) = delete;
  UcxEndpoints& operator=(const UcxEndpoints&) = delete;
  ~UcxEndpoints();

  void Listen(Listener listener) { listener_ = std::move(listener); }
  const std::string& address() const { return address_; }
  // Takes a node's address(), and sends what has been waiting for that.
  void SetAddress(int node, std::string_view address);

  // These are as in GroupConnections.
  void Send(int node, uint64_t number, std::span<const std::byte> bytes, int& pending,
            bool wants_receipt);
  void Receive(int node, uint64_t number, std::span<std::byte> bytes, int& pending);

  // Becomes readable when Advance() has something to do, once that has returned false.
  int descriptor() const;
  // This does not count as a use, because the descriptor stays readable until polling has stopped.
  void OnReadable() { polling_ = true; }
  // Polls UCX if it was used within `polling_time`, and returns whether anything happened.
  bool Advance(Time now, Milliseconds polling_time);

 private:
  struct Unsent {
    uint64_t number = 0;
    std::span<const std::byte> bytes;
    int* pending = nullptr;
    bool wants_receipt = false;
  };
  struct Peer {
    UcxEndpoints* owner = nullptr;
    int node = 0;
    std::string address;
    uint64_t mask = 0;
    ucp_ep_h endpoint = nullptr;
    bool faulty = false;
    std::vector<Unsent> unsent;
  };
  // A send or a receive that UCX has not completed yet.
  struct PendingRequest {
    int node = 0;
    int* pending = nullptr;
    bool incoming = false;
  };

  void Flush(Peer& peer);
  void Track(ucs_status_ptr_t request, PendingRequest entry);
  void OnDone(void* request, ucs_status_t status);
  void OnFault(int node, ucs_status_t status);
  ucp_request_param_t Parameters();

  Ucx& ucx_;
  const int here_;
  // Random bits in every tag that this node takes. Only nodes that have its address know them.
  const uint64_t mask_;
  ucp_worker_h worker_ = nullptr;
  std::string address_;
  Listener listener_;
  std::unordered_map<int, Peer> peers_;
  std::unordered_map<void*, PendingRequest> requests_;
  bool used_ = true;
  bool polling_ = false;
  Time last_use_;
};

}  // namespace gradbus::engine::net
