// Every call that gradbus makes into UCX goes through this table.
#pragma once

#include <ucp/api/ucp.h>

#include <string>
#include <string_view>
#include <vector>

#include "base/symbols.h"

#define GRADBUS_UCX_FUNCTIONS(X) \
  X(ucp_cleanup)                 \
  X(ucp_config_modify)           \
  X(ucp_config_read)             \
  X(ucp_config_release)          \
  X(ucp_ep_close_nbx)            \
  X(ucp_ep_create)               \
  X(ucp_init_version)            \
  X(ucp_request_cancel)          \
  X(ucp_request_check_status)    \
  X(ucp_request_free)            \
  X(ucp_tag_recv_nbx)            \
  X(ucp_tag_send_sync_nbx)       \
  X(ucp_tag_send_nbx)            \
  X(ucp_worker_arm)              \
  X(ucp_worker_create)           \
  X(ucp_worker_destroy)          \
  X(ucp_worker_get_address)      \
  X(ucp_worker_get_efd)          \
  X(ucp_worker_progress)         \
  X(ucp_worker_release_address)  \
  X(ucs_status_string)

namespace gradbus::engine::net {

// As UCX names them, such as "mlx5_0:1".
std::vector<std::string> RdmaPorts();

// The library stays loaded for good.
class Ucx : public Symbols {
 public:
  // Throws if it does not load.
  Ucx();
  Ucx(const Ucx&) = delete;
  Ucx& operator=(const Ucx&) = delete;
  ~Ucx();

  // Starts UCX, or throws. It uses only RDMA, unless `any_transport` leaves the choice to UCX_TLS.
  // UCX's own TCP lets whoever reaches its port write the process's memory.
  void Start(bool any_transport);
  ucp_context_h context() const { return context_; }
  // Throws if a call failed while trying to do `action`.
  void Check(ucs_status_t status, std::string_view action) const;

  GRADBUS_UCX_FUNCTIONS(GRADBUS_DECLARE_FUNCTION)

 private:
  ucp_context_h context_ = nullptr;
};

}  // namespace gradbus::engine::net
