#include "daemon/engine/net/ucx.h"

#include <filesystem>
#include <system_error>

#include "base/error.h"

namespace gradbus::engine::net {

std::vector<std::string> RdmaPorts() {
  std::vector<std::string> ports;
  std::error_code none;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", none)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", none)) {
      ports.push_back(
          fmt::format("{}:{}", device.path().filename().string(), port.path().filename().string()));
    }
  }
  return ports;
}

Ucx::Ucx() {
  constexpr const char* kFix = "install UCX 1.14 or later where gradbusd finds it";
  void* library = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const std::string_view cause = dlerror();  // NOLINT(concurrency-mt-unsafe): it is per thread.
    Throw(ErrorCode::kUnsupported, "RDMA needs UCX, which does not load ({:?}); {}", cause, kFix);
  }
  GRADBUS_UCX_FUNCTIONS(GRADBUS_FIND_FUNCTION)
  if (missing != nullptr) Throw(ErrorCode::kUnsupported, "UCX lacks {}; {}", missing, kFix);
}

Ucx::~Ucx() {
  if (context_ != nullptr) ucp_cleanup(context_);
}

void Ucx::Start(bool any_transport) {
  ucp_config_t* config = nullptr;
  Check(ucp_config_read(nullptr, nullptr, &config), "read its UCX_ variables");
  if (!any_transport) ucp_config_modify(config, "TLS", "ib");
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  const ucs_status_t status =
      ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context_);
  ucp_config_release(config);
  Check(status, "start");
}

void Ucx::Check(ucs_status_t status, std::string_view action) const {
  if (status == UCS_OK) return;
  Throw(ErrorCode::kUnsupported,
        "UCX cannot {}: {}; check gradbusd's UCX_ variables, and see its log", action,
        ucs_status_string(status));
}

}  // namespace gradbus::engine::net
